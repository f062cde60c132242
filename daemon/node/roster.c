#include "daemon/node/roster.h"

bool mu_roster_hears(const mu_roster *roster, int node)
{
    return roster->nodes[roster->self].hears & mu_only(node);
}

static bool is_partner(const mu_roster *roster, int node)
{
    return mu_roster_hears(roster, node) && (roster->alike & mu_only(node));
}

int mu_roster_choose(const mu_roster *roster)
{
    int node = 0;
    while (node < roster->self &&
           !(is_partner(roster, node) && roster->nodes[node].follows == node))
        node++;
    return node;
}

bool mu_roster_intact(const mu_roster *roster, mu_nodes members)
{
    for (int node = 0; node < roster->count; node++) {
        if ((members & mu_only(node)) && (members & ~roster->nodes[node].hears))
            return false;
    }
    return true;
}

mu_nodes mu_roster_group(const mu_roster *roster)
{
    if (roster->nodes[roster->self].follows != roster->self)
        return 0;
    mu_nodes group = mu_only(roster->self);
    for (int node = 0; node < roster->count; node++) {
        if (is_partner(roster, node) && roster->nodes[node].follows == roster->self &&
            mu_roster_intact(roster, group | mu_only(node)))
            group |= mu_only(node);
    }
    return group;
}

bool mu_roster_idle(const mu_roster *roster)
{
    for (int node = 0; node < roster->count; node++) {
        if (mu_roster_hears(roster, node) && roster->nodes[node].job)
            return false;
    }
    return true;
}

int mu_roster_speaker(const mu_roster *roster)
{
    const mu_standing *own = &roster->nodes[roster->self];
    for (int node = 0; node < roster->count && !own->leads; node++) {
        if (mu_roster_hears(roster, node) && roster->nodes[node].leads)
            return node;
    }
    return own->leads || own->follows == MU_NOBODY ? roster->self : own->follows;
}
