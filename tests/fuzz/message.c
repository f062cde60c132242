/* A line from the control socket. Whatever it holds, there must be a reply that can be sent. */
#include "proto/message.h"

#include "base/json.h"
#include "target.h"

void target_prepare(void)
{
}

bool target_accepts(const char *input, int64_t size)
{
    mu_request request;
    mu_error error;
    mu_rpc_code code = mu_request_parse(&request, input, size, &error);
    if (request.id) {
        json_t *reply = code == MU_RPC_OK
                            ? mu_message_result(request.id, json_incref(request.params))
                            : mu_message_error(request.id, code, &error);
        char *text = mu_json_dump(reply, JSON_COMPACT, &(mu_error){0});
        assert(text);
        free(text);
        json_decref(reply);
    }
    if (code == MU_RPC_OK)
        mu_params_bind(request.method, request.params);
    mu_request_free(&request);
    return verdict(code == MU_RPC_OK, &error);
}
