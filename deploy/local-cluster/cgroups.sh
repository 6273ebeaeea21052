# shellcheck shell=bash
# The machines' cgroups, v1 or v2. Each machine's is a child of that of the one which started it.

# In v2, a cgroup that gives controllers to its children may hold no process. So a machine's own
# processes are in a child with this name.
leaf=init

# Decided here, before a machine hides /sys.
cgroup_version=1
[[ ! -e /sys/fs/cgroup/cgroup.controllers ]] || cgroup_version=2

# Prints "CONTROLLERS PATH" for each v1 hierarchy.
hierarchies() {
    awk -F: '$2 {print $2, $3}' /proc/self/cgroup
}

# Prints this machine's folder in each hierarchy.
own_cgroups() {
    local controllers path
    if ((cgroup_version == 2)); then
        path=$(sed -n 's/^0:://p' /proc/self/cgroup)
        echo "/sys/fs/cgroup${path%/"$leaf"}"
    else
        hierarchies | while read -r controllers path; do
            echo "/sys/fs/cgroup/${controllers#name=}$path"
        done
    fi
}

# Whether systemd manages this v2 cgroup, and so must be asked for one that is ours to divide.
needs_systemd_scope() {
    ((cgroup_version == 2)) && [[ -d /run/systemd/system ]] &&
        [[ $(own_cgroups) != */stream-npu-cluster-$$.scope ]]
}

# Gives this machine's v2 controllers to its children. In v1 they have them already.
delegate_controllers() {
    local cgroup controller
    ((cgroup_version == 2)) || return 0
    cgroup=$(own_cgroups)
    for controller in cpu cpuset memory pids; do
        grep -qw $controller "$cgroup/cgroup.controllers" ||
            fail "the kubelet needs the $controller controller: enable it for $cgroup"
    done
    # Only the kernel's root has no type, and it may keep its processes.
    if [[ -e $cgroup/cgroup.type ]]; then
        ! grep -qx 0 "$cgroup/cgroup.procs" ||
            fail "$cgroup holds a process of another PID namespace: start from another cgroup"
        mkdir -p "$cgroup/$leaf"
        wait_until move_processes "$cgroup" "$cgroup/$leaf"
    fi
    sed 's/[^ ]\+/+&/g' "$cgroup/cgroup.controllers" >"$cgroup/cgroup.subtree_control"
}

# move_processes FROM TO: fails if some are left, since they may fork meanwhile.
move_processes() {
    local pid
    for pid in $(<"$1/cgroup.procs"); do
        echo "$pid" >"$2/cgroup.procs" || true  # It has ended.
    done
    [[ -z $(<"$1/cgroup.procs") ]]
}

# enter_cgroups NAME: moves into that machine's cgroups, and makes them if they are new.
enter_cgroups() {
    local parent cgroup setting
    for parent in $(own_cgroups); do
        cgroup=$parent/$1
        mkdir -p "$cgroup"
        if ((cgroup_version == 1)) && [[ -e $parent/cpuset.cpus ]]; then
            for setting in cpuset.cpus cpuset.mems; do
                cat "$parent/$setting" >"$cgroup/$setting"
            done
        fi
        [[ ! -d $cgroup/$leaf ]] || cgroup+=/$leaf
        echo $BASHPID >"$cgroup/cgroup.procs"
    done
}

# remove_cgroups NAME: fails while that machine has a process.
remove_cgroups() {
    local parent
    for parent in $(own_cgroups); do
        [[ ! -d $parent/$1 ]] || find "$parent/$1" -depth -type d -delete || return 1
    done
}

# Run inside a machine: shows only its own cgroups.
mount_cgroups() {
    local controllers
    if ((cgroup_version == 2)); then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
    else
        mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
        hierarchies | while read -r controllers _; do
            mount --mkdir -t cgroup -o "${controllers/#name=/none,name=}" \
                cgroup "/sys/fs/cgroup/${controllers#name=}"
        done
    fi
}
