#include "daemon/log.h"

#include "cli/print.h"

#include <limits.h>
#include <stdarg.h>
#include <time.h>

void mu_log_open(void)
{
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
}

void mu_log(mu_log_level level, const char *format, ...)
{
    static const char *const labels[] = {
        [MU_LOG_INFO] = "", [MU_LOG_WARNING] = "warning: ", [MU_LOG_ERROR] = "error: "};
    char text[PATH_MAX], clock[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    time_t now = time(NULL);
    strftime(clock, sizeof clock, "%F %T", localtime_r(&now, &(struct tm){0}));
    mu_print_line(stderr, "%s %s%s", clock, labels[level], text);
}
