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
