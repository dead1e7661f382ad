# shellcheck shell=bash
# Makes the node's images, as archives in $NODE_WORK/images. No registry is used, so every base image is a stand-in.

# with_scratch COMMAND...: the command has these folders of the machine to itself, empty and in memory.
with_scratch() {
    # shellcheck disable=SC2016 # The inner shell expands them.
    unshare --mount sh -ec 'for folder in /var/lib /var/cache /var/tmp; do mount -t tmpfs tmpfs $folder; done; exec "$@"' - "$@"
}

# buildah starts itself again with no environment, so it must find its libraries through the loader's cache.
make_loader_cache() { with_scratch ldconfig -X -C "$NODE_TOOLS/ld.so.cache" "$NODE_TOOLS"/{usr/,}lib/x86_64-linux-gnu; }

# A minimal Debian 12, in place of debian:bookworm-slim. The options only make it quicker to copy and to install into.
make_debian() {
    TMPDIR=/var/tmp with_scratch mmdebstrap --quiet --mode=root --variant=apt --include=passwd \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
        --aptopt='Acquire::Languages "none"' bookworm "$NODE_TOOLS/debian.tar"
}

# build NAME CONTEXT [FLAG...]: builds an image. Its steps share this machine's network, for apt, but not its mounts.
build() {
    local log=$NODE_WORK/buildah.log
    in_storage build --isolation chroot --pull-never --no-hosts=false --tag "$1" \
        --signature-policy "$NODE_TOOLS/etc/containers/policy.json" "${@:3}" "$2" >>"$log" 2>&1 || { tail -n 30 "$log" && false; }
}

in_storage() {
    echo "network.network_config_dir = '$NODE_WORK/storage'" >"$NODE_WORK/containers.conf"
    # shellcheck disable=SC2016 # The inner shell expands them.
    CONTAINERS_CONF=$NODE_WORK/containers.conf XDG_DATA_HOME=$NODE_WORK/storage TMPDIR=$NODE_WORK/images with_scratch \
        sh -c 'mount --bind "$NODE_TOOLS/ld.so.cache" /etc/ld.so.cache && exec "$@"' - \
        buildah --root "$NODE_WORK/storage/root" --runroot "$NODE_WORK/storage/run" --storage-driver overlay "$@"
}

save() {
    in_storage push --quiet --signature-policy "$NODE_TOOLS/etc/containers/policy.json" \
        "$1" "docker-archive:$(mktemp -u "$NODE_WORK/images/XXXXXX.tar"):$1"
}

# stand_in NAME STEPS [FILE...]: an image from these steps of a Dockerfile, which can copy the files by their names.
stand_in() {
    local context
    context=$(mktemp -d "$NODE_WORK/images/context.XXXXXX")
    for file in "${@:3}"; do cp -L "$file" "$context"; done
    echo -e "$2" >"$context/Dockerfile"
    build "$1" "$context" && rm -r "$context"
}

make_system_images() {
    local debian=docker.io/library/debian:bookworm-slim etcd
    etcd=$(sed -n 's/^    image: //p' deploy/helm/baton/values.yaml)
    stand_in $debian 'FROM scratch\nADD debian.tar /\nENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        "$NODE_TOOLS/debian.tar"
    stand_in localhost/pause:1 "FROM $debian\nUSER 65535\nENTRYPOINT [\"sleep\", \"infinity\"]"
    stand_in "$etcd" "FROM $debian\nCOPY etcd /usr/local/bin/" "$(command -v etcd)"
    save localhost/pause:1
    save "$etcd"
}

# In place of NVIDIA's image: Debian, with a source of packages that have NVIDIA's names and no files.
make_cuda_base() {
    local folder=$NODE_WORK/images/package name
    mkdir -p "$folder/DEBIAN"
    for name in cuda-nvrtc-13-0 libcublas-13-0 libnccl2; do
        printf '%s\n' "Package: $name" 'Version: 1+cuda13.0' 'Architecture: all' 'Maintainer: none' 'Description: empty' \
            >"$folder/DEBIAN/control"
        dpkg-deb --build "$folder" "$folder-$name.deb" >/dev/null
        cat "$folder/DEBIAN/control"
        printf 'Filename: ./package-%s.deb\nSize: %s\nSHA256: %.64s\n\n' \
            $name "$(stat --format %s "$folder-$name.deb")" "$(sha256sum "$folder-$name.deb")"
    done >"$NODE_WORK/images/Packages"
    stand_in "docker.io/$(sed -n 's/^FROM \(.*\) AS cuda$/\1/p' deploy/Dockerfile)" 'FROM docker.io/library/debian:bookworm-slim
        COPY Packages *.deb /empty/
        RUN echo "deb [trusted=yes] file:/empty ./" >>/etc/apt/sources.list' "$NODE_WORK"/images/{Packages,*.deb}
}

# make_baton_image CHECKOUT BINARY TAG [STAGE]: runs every step of the Dockerfile's `build` stage, and of that one or `cpu`.
# The stand-in for Rust's image has a cargo that compiles nothing, and hands over the binary.
make_baton_image() {
    cp "$2" "$NODE_WORK/images/built"
    stand_in "docker.io/library/$(sed -n 's/^FROM \(.*\) AS build$/\1/p' "$1/deploy/Dockerfile")" \
        'FROM docker.io/library/debian:bookworm-slim\nCOPY cargo built /usr/local/bin/' tests/node/cargo "$NODE_WORK/images/built"
    build "docker.io/library/baton:$3" "$1" --file "$1/deploy/Dockerfile" --target "${4:-cpu}"
    save "docker.io/library/baton:$3"
}
