# shellcheck shell=bash
# Makes the node's images, as archives in $NODE_WORK/images. No registry is used, so every base image is a stand-in.

# A minimal Debian 12, in place of debian:bookworm-slim. The options only make it quicker to copy and to install into.
make_debian() {
    unshare --mount mmdebstrap --quiet --mode=root --variant=apt --include=passwd \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
        --aptopt='Acquire::Languages "none"' bookworm "$NODE_TOOLS/debian.tar"
}

# build NAME CONTEXT [FLAG...]: builds an image. Its steps share this machine's network, for apt, but not its mounts.
build() {
    local log=$NODE_WORK/buildah.log
    in_storage build --isolation chroot --pull-never --no-hosts=false --tag "$1" \
        --signature-policy "$NODE_TOOLS/etc/containers/policy.json" "${@:3}" "$2" >>"$log" 2>&1 || { tail -n 30 "$log" && false; }
}

# buildah starts itself again with no environment, so it must find its libraries through the loader's cache.
in_storage() {
    # shellcheck disable=SC2016 # The inner shell expands them.
    XDG_DATA_HOME=$NODE_WORK/storage TMPDIR=$NODE_WORK/images unshare --mount sh -c \
        'mount -t tmpfs tmpfs /var/lib && mount --bind "$NODE_TOOLS/ld.so.cache" /etc/ld.so.cache && exec "$@"' - \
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

# make_baton_image CHECKOUT BINARY TAG: runs every step of the Dockerfile's `build` and `cpu` stages. The stand-in for
# Rust's image has a cargo that compiles nothing, and hands over the binary.
make_baton_image() {
    cp "$2" "$NODE_WORK/images/built"
    stand_in "docker.io/library/$(sed -n 's/^FROM \(.*\) AS build$/\1/p' "$1/deploy/Dockerfile")" \
        'FROM docker.io/library/debian:bookworm-slim\nCOPY cargo built /usr/local/bin/' tests/node/cargo "$NODE_WORK/images/built"
    build "docker.io/library/baton:$3" "$1" --file "$1/deploy/Dockerfile" --target cpu
    save "docker.io/library/baton:$3"
}
