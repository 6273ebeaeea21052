# shellcheck shell=bash
# Sourced by every script here: where things are, and how to stop or wait.
set -euo pipefail

scripts=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
export CLUSTER_CACHE=${CLUSTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/stream-npu-cluster}
conda_dir=$CLUSTER_CACHE/conda
debian_dir=$CLUSTER_CACHE/debian
images_dir=$CLUSTER_CACHE/images
image_store=$images_dir/store
PATH=$conda_dir/bin:$debian_dir/usr/bin:$debian_dir/usr/sbin:$PATH:/usr/sbin:/sbin

fail() {
    echo "error: $*" >&2
    exit 1
}

require() {
    local program
    for program; do
        command -v "$program" >/dev/null || fail "$program is missing: run $scripts/install"
    done
}

debian_mirror() {
    local mirrors
    # shellcheck disable=SC2016  # apt expands it.
    mirrors=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm')
    [[ $mirrors ]] || fail "apt has no index of Debian 12: run apt-get update"
    echo "${mirrors%%$'\n'*}"
}

wait_until() {
    local deadline=$((SECONDS + 180))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || fail "timed out waiting for: $*"
        sleep 0.2
    done
}

((EUID == 0)) || fail "the local cluster needs root; CONTRIBUTING.md shows how to test on another"
for folder in "$scripts" "$CLUSTER_CACHE" "${TMPDIR:-/tmp}"; do
    [[ ! $folder =~ ^/(run|var/lib|var/log)/ ]] || fail "move $folder: the cluster hides that place"
done
