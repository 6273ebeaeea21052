# shellcheck shell=bash disable=SC2034,SC2154
# The cluster's addresses. The machines share a bridge with no uplink, and always have IPv4.

# N is a node's number.
declare -A control_plane_ip=([ipv4]=10.200.0.1 [ipv6]=fd00:200::1)
declare -A node_ip=([ipv4]=10.200.0.1N [ipv6]=fd00:200::1N)
declare -A prefix_length=([ipv4]=24 [ipv6]=64)
declare -A node_pod_range=([ipv4]=10.244.N.0/24 [ipv6]=fd00:244:0:N::/64)
declare -A pod_range=([ipv4]=10.244.0.0/16 [ipv6]=fd00:244::/48)
declare -A service_range=([ipv4]=10.96.0.0/24 [ipv6]=fd00:96::/112)

machine_families=(ipv4)
[[ $ip_families == ipv4 ]] || machine_families+=(ipv6)

# listed TABLE [N]: its entries for the pods' families, in their order, with commas.
listed() {
    local -n table=$1
    local list=${ip_families/ipv4/${table[ipv4]}}
    list=${list/ipv6/${table[ipv6]}}
    echo "${list//N/${2:-}}"
}

# Makes the machine a router. Run it before any link is made.
enable_forwarding() {
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/ip_forward
    [[ $ip_families != ipv4 ]] || return 0
    echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
    # Duplicate address detection would leave each new link useless for a second or two.
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
}
