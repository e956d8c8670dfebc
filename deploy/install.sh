#!/bin/sh
# Install this bundle beside the running release, and switch to it once its models have passed.
set -eu
umask 022

usage="usage: install.sh [--python PROGRAM] [--no-service] [--root DIR]
  --python PROGRAM  the Python to build on (by default, the bundle's version from PATH)
  --no-service      install no user or units, and start nothing, as in a container
  --root DIR        install under DIR instead of /, with no service"

fail() {
    printf 'install.sh: %s\n' "$*" >&2
    exit 1
}

python='' root='' service=true
while [ $# -gt 0 ]; do
    case $1 in
    --python) python=${2:?needs a program} && shift ;;
    --root) root=$(realpath -m -- "${2:?needs a directory}") service=false && shift ;;
    --no-service) service=false ;;
    -h | --help) echo "$usage" && exit ;;
    *) fail "$1 is not an option.
$usage" ;;
    esac
    shift
done

bundle=$(dirname "$(realpath -- "$0")")
prefix=$root/opt/scenewise
config=$root/etc/scenewise/scenewise.toml

check_board() {
    [ -f "$bundle/TARGET" ] || fail "Run the copy inside a bundle, which \`make bundle\` builds."
    (cd "$bundle" && sha256sum --check --quiet SHA256SUMS) ||
        fail "The bundle does not match its SHA256SUMS. Copy and unpack it again."
    read -r name arch version <"$bundle/TARGET"
    [ -n "$python" ] || python=$(command -v "python$version" || echo python3)
    actual=$("$python" -Ic 'import platform, sys
print(platform.machine(), "%d.%d" % sys.version_info[:2])') ||
        fail "$python does not run. Name Python $version with --python."
    [ "$actual" = "$arch $version" ] ||
        fail "This bundle is for $arch with Python $version, but $python is $actual." \
            "Build one for that, or name another Python with --python."
    [ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "Run it with sudo, or pass --root DIR."
    [ -e "$config" ] || [ ! -L "$config" ] ||
        fail "$config is a broken symbolic link. Mount its disk, or remove the link."
    ! $service || [ -d /run/systemd/system ] || fail "systemd is not running. Pass --no-service."
}

# Runs on every exit, including a failure. Keeps the releases that `current` and `previous` link to.
remove_unused_releases() {
    rm -f -- "$config.installing"
    for directory in "$prefix"/releases/*; do
        for link in current previous; do
            [ "$(realpath -m "$prefix/$link")" != "$(realpath -m "$directory")" ] || continue 2
        done
        rm -rf -- "$directory"
    done
}

unpack_release() {
    echo "Installing $name"
    release=$(mktemp -d "$prefix/releases/$name.XXXX")
    chmod 755 "$release"
    "$python" -I -m venv --without-pip "$release"
    set -- "$bundle"/wheels/pip-*.whl
    PIP_CONFIG_FILE=/dev/null "$release/bin/python" -I "$1/pip" --isolated install --quiet \
        --disable-pip-version-check --no-cache-dir --no-compile --no-index --no-deps \
        "$bundle"/wheels/*.whl ||
        fail "The libraries did not install; the running release is untouched. Check the disk."
    # The service cannot write bytecode. Tests and unused MAVLink dialects take the longest.
    "$release/bin/python" -I -W ignore -m compileall -qq -j 0 \
        -x '/tests/|/dialects/(?!v20/common\.py)' "$release/lib" || true
    cp -R "$bundle"/*.model "$bundle/systemd" "$release"
    mkdir "$release/cache"
}

# Run `doctor` as the service's user, with its settings. This also fills its Numba cache.
test_release() {
    echo "Checking it. Compiling the kernels can take minutes on a small board."
    settings=$config
    if [ ! -e "$config" ]; then
        settings=$config.installing # relative paths in it start from this directory
        install -D -m 640 "$bundle/scenewise.toml" "$settings"
    fi
    set -- "$release/bin/scenewise" doctor
    if [ -f "$bundle/MODELS" ]; then
        while read -r model; do set -- "$@" "$model=$release/$model.model"; done <"$bundle/MODELS"
    else
        set -- "$@" "$release/scenes.model"
    fi
    set -- env -C / -u PYTHONPATH NUMBA_CACHE_DIR="$release/cache" \
        SCENEWISE_CACHE="$release/cache" "$@" --config "$settings" --no-io
    if $service; then
        install -D -m 644 "$bundle/systemd/sysusers.conf" /etc/sysusers.d/scenewise.conf
        systemd-sysusers /etc/sysusers.d/scenewise.conf
        chown scenewise: "$release/cache"
        chgrp scenewise "$settings"
        set -- runuser -u scenewise -- "$@"
    fi
    "$@" ||
        fail "The new release failed its checks, so it was removed and nothing was switched."
}

# set_link NAME TARGET: atomically point the link NAME at TARGET.
set_link() {
    ln -sfn "$2" "$prefix/$1.new"
    mv -T "$prefix/$1.new" "$prefix/$1"
}

restart_service() {
    install -m 644 "$prefix"/current/systemd/*.service /etc/systemd/system &&
        systemctl daemon-reload &&
        systemctl enable --quiet scenewise &&
        systemctl restart scenewise &&
        systemctl try-restart 'scenewise-camera@*'
}

switch_to_release() {
    trap '' HUP INT PIPE TERM # a dropped connection must not leave it half switched
    mkdir -p "$root/usr/local/bin"
    old_current=$(readlink "$prefix/current" || true)
    old_previous=$(readlink "$prefix/previous" || true)
    sync -f "$release" "$settings" # or a power loss could leave the link pointing at empty files
    [ "$settings" = "$config" ] || mv "$settings" "$config"
    [ -z "$old_current" ] || set_link previous "$old_current"
    set_link current "releases/${release##*/}"
    ln -sfn "$prefix/current/bin/scenewise" "$root/usr/local/bin/scenewise"
    sync -f "$prefix"
    ! $service || restart_service || roll_back
    [ "$settings" = "$config" ] && action=Kept || action=Wrote
    echo "$action the settings in $config"
    echo "Switched $prefix/current to $name"
}

roll_back() {
    hint="See why with: journalctl -u scenewise"
    [ -n "$old_current" ] || fail "The service did not start. $hint"
    set_link current "$old_current"
    if [ -n "$old_previous" ]; then
        set_link previous "$old_previous"
    else
        rm "$prefix/previous"
    fi
    sync -f "$prefix"
    restart_service || fail "The service starts with neither release; the old one is kept. $hint"
    fail "The service did not start, so it runs the old release again. $hint"
}

check_board
mkdir -p "$prefix/releases"
exec 9>"$prefix/install.lock"
flock -n 9 || fail "Another installation is running. Wait for it to end."
trap remove_unused_releases EXIT
trap 'exit 130' HUP INT PIPE TERM
remove_unused_releases # a release left by a power loss may have filled the disk
unpack_release
test_release
switch_to_release
