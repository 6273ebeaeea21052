# shellcheck shell=bash disable=SC2034
# The kind of cluster that the environment asks for. CONTRIBUTING.md describes the variables.

feature_gates=()
alpha_apis=()
case ${CLUSTER_DRA_GATES:-false} in
true)
    gates=DRAPartitionableDevices=true,DRADeviceTaints=true,DRAExtendedResource=true
    feature_gates=(--feature-gates "$gates,ResourceHealthStatus=true")
    # Without this, the scheduler waits for DeviceTaintRules for ever, and schedules no pod at all.
    alpha_apis=(--runtime-config=resource.k8s.io/v1alpha3=true)
    ;;
false) ;;
*) fail "CLUSTER_DRA_GATES: expected true or false, got '$CLUSTER_DRA_GATES'" ;;
esac

ip_families=${CLUSTER_IP_FAMILIES:-ipv4}
[[ $ip_families =~ ^(ipv4|ipv6|ipv4,ipv6|ipv6,ipv4)$ ]] ||
    fail "CLUSTER_IP_FAMILIES: expected ipv4, ipv6, ipv4,ipv6 or ipv6,ipv4, got '$ip_families'"
[[ $ip_families == ipv4 || -d /proc/sys/net/ipv6 ]] ||
    fail "CLUSTER_IP_FAMILIES: this kernel has no IPv6; choose ipv4"
