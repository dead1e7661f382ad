# shellcheck shell=bash
# Installs what tests and checks need, under the target folder wherever it can. Sourced from the repository's root.
#
# Callers test these functions with `if`, which switches `set -e` off, so every step that can fail says what follows.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
tools=$target/tests

have() { command -v "$1" >/dev/null; }

say() { printf '\n==> %s\n' "$*"; }

can_use_apt() { [[ $EUID == 0 ]] && have apt-get; }

# apt_install PACKAGE...
apt_install() {
    can_use_apt || return
    say "Installing $*"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# python_environment NAME REQUIREMENT...: makes $tools/NAME, unless it already has these requirements.
python_environment() {
    local folder=$tools/$1
    shift
    [[ -f $folder/requirements && $(<"$folder/requirements") == "$*" ]] && return
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv || return
    say "Installing $* into $folder"
    python3 -m venv --clear "$folder" && "$folder/bin/pip" install --quiet --no-compile "$@" &&
        echo "$*" >"$folder/requirements"
}

# The generators' environment, $tools/torch. With PyPI's build of torch it takes over 5 GB.
provide_torch() { python_environment torch 'torch>=2.11,<2.17' numpy transformers==5.27.1; }

# Debian's package is only unpacked, since installing it would start a service.
provide_etcd() {
    PATH=$PATH:$tools/etcd/usr/bin:$tools/etcd/bin
    have etcd && return
    say "Installing etcd into $tools/etcd"
    if have apt-get; then
        can_use_apt && apt-get update -qq
        mkdir -p "$tools/etcd" &&
            (cd "$tools/etcd" && apt-get download -qq etcd-server && dpkg-deb --extract ./etcd-server_*.deb .) && return
    fi
    have micromamba && rm -rf "$tools/etcd" &&
        micromamba create --quiet --yes --prefix "$tools/etcd" --channel conda-forge etcd
}

provide_kubernetes() {
    local folder=$tools/kubernetes
    provide_etcd || return
    have helm && have kubectl && have kube-apiserver && have kube-controller-manager && have openssl && return
    # In front, so that a stray kubectl of another version is not paired with this server.
    PATH=$folder/bin:$PATH
    [[ -f $folder/installed ]] && return
    have micromamba || return
    say "Installing Helm and Kubernetes into $folder"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge \
        kubernetes-helm=4.2 kubernetes-client=1.34 kubernetes-server=1.34 openssl && touch "$folder/installed"
}

# As with etcd, the package is only unpacked.
provide_promtool() {
    PATH=$PATH:$tools/prometheus/usr/bin
    have promtool && return
    have apt-get || return
    say "Installing promtool into $tools/prometheus"
    can_use_apt && apt-get update -qq
    mkdir -p "$tools/prometheus" && cd "$tools/prometheus" || return
    # Newer releases have a package for promtool alone.
    { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && dpkg-deb --extract ./prom*.deb .
    cd "$OLDPWD" && have promtool
}

provide_s3() {
    PATH=$PATH:$tools/seaweedfs/bin
    have weed && return
    have micromamba || return
    say "Installing SeaweedFS into $tools/seaweedfs"
    rm -rf "$tools/seaweedfs"
    micromamba create --quiet --yes --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs=4.18
}

provide_browser() { have chromedriver || apt_install chromium chromium-driver; }

provide_namespaces() {
    local probe=baton-probe-$$ status=0
    PATH=$PATH:/usr/sbin:/sbin
    [[ $EUID == 0 ]] && { have ip || apt_install iproute2; } && ip netns add "$probe" || return
    ip -n "$probe" link add name lan type bridge && ip -n "$probe" link add name one type veth peer name two || status=1
    ip netns delete "$probe"
    return $status
}

# NVRTC alone compiles kernels: it needs neither a toolkit nor a driver.
provide_nvrtc() {
    python_environment nvrtc 'nvidia-cuda-nvrtc==13.0.*' || return
    local library=("$tools"/nvrtc/lib/python*/site-packages/nvidia/cu13/lib/libnvrtc.so.13)
    local folder=${library[0]%/*}
    # The bare name is tried first, and could otherwise find another version on the system.
    [[ -f ${library[0]} ]] && ln -sf libnvrtc.so.13 "$folder/libnvrtc.so" || return
    export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# generate FOLDER COMMAND...: runs the command unless the generators, as they are now, have already filled the folder.
generate() {
    local stamp=$1/generated-by version
    shift
    version=$(cat tests/reference/*.py | cksum)
    [[ -f $stamp && $(<"$stamp") == "$version" ]] && return
    rm -f "$stamp"
    "$@" && echo "$version" >"$stamp"
}
