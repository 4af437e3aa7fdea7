# shellcheck shell=bash
# The scripts in this folder share this set-up. Source it; it runs nothing by itself.

scripts=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
root=$(dirname "$scripts")
caches=${XDG_CACHE_HOME:-$HOME/.cache}
PATH=$PATH:/usr/sbin:/sbin:/usr/local/go/bin # These are not always on a user's path.

usage() { sed -n '2,/^set /s/^# \?//p' "$0" >&2 && exit 2; }
say() { echo "${0##*/}: $*" >&2; }
die() { say "$@" && exit 2; }

# locked FILE COMMAND...: runs the command while no other script holds the file.
locked() {
  mkdir -p "$(dirname "$1")"
  (flock 9 && shift || exit; "$@") 9>"$1"
}

# Installs whichever of the Debian packages are missing. Nothing else is ever done with sudo.
install_packages() {
  local package missing=()
  (($#)) || return 0
  command -v apt-get >/dev/null || die "there is no apt-get; install this system's equivalent of Debian's $*"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  locked "$caches/verbline/apt.lock" apt_install "${missing[@]}"
}

apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install $*"
    apt=(sudo "${apt[@]}")
  fi
  say "installing $*"
  "${apt[@]}" update >&2
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# Fails, saying what is needed, unless scripts/vm can serve this host.
require_guest_host() {
  local system=unknown
  # shellcheck source=/dev/null
  [[ ! -r /etc/os-release ]] || system=$(. /etc/os-release && echo "${ID:-linux} ${VERSION_ID:-}")
  [[ $system == 'debian 12' && $(uname -m) == x86_64 ]] && command -v apt-get >/dev/null && return
  die "the guest needs a Debian 12 amd64 host with apt-get, since it runs Debian's kernel on the host's /usr;" \
    "this is $system on $(uname -sm). Use a debian:12 container (it needs no privileges), or give this host" \
    "a device: sudo rdma link add rxe0 type rxe netdev INTERFACE"
}

# Fails unless the go command can build this module.
require_go() {
  local problem
  problem=$(go -C "$root" list -m 2>&1) ||
    die "this needs Go $(sed -n 's/^go //p' "$root/go.mod") or later, from https://go.dev/dl: $problem"
}

# The next three print the packages for what is missing. They look for files, so that a host
# without apt-get passes if it has them.
missing_compiler() { command -v "$(go env CC)" >/dev/null && [[ -f /usr/include/stdlib.h ]] || echo gcc libc6-dev; }
missing_headers() { [[ -f /usr/include/infiniband/verbs.h && -f /usr/include/rdma/rdma_cma.h ]] || echo libibverbs-dev librdmacm-dev; }
missing_libraries() { [[ $(ldconfig -p) == *librdmacm.so.1* && -d /etc/libibverbs.d ]] || echo ibverbs-providers librdmacm1; }

# Prints the host's RDMA devices that have an active port, as a,b,c.
host_devices() {
  { grep -sl ': ACTIVE$' /sys/class/infiniband/*/ports/*/state || true; } | cut -d/ -f5 | uniq | paste -sd,
}

# Prints the name and commit of each release that today's code must stay compatible with.
releases() {
  local list=$root/internal/compat/releases.txt
  ! grep -Ev '^(#.*|[a-z0-9.-]+ [0-9a-f]{40})?$' "$list" >&2 || die "each line of $list needs a name and a full commit hash"
  grep '^[^#]' "$list" || die "$list names no release"
}
