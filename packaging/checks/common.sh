# shellcheck shell=bash
# Shared by the checks, which start at the top of the repository.
set -euo pipefail
top=$PWD
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR=$target
unset DEBUGINFOD_URLS XDG_STATE_HOME PERF_CONFIG
# The function in app.c.
known=spin_for_the_check

work=$(mktemp -d)
chmod 755 "$work"
app=
clean_up() {
    stop_app
    rm -rf "$work"
}
trap clean_up EXIT

ok() { echo "ok: $*"; }
fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# need COMMAND:PACKAGE... installs the packages whose commands are missing.
need() {
    local pair missing=()
    for pair; do
        command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" > /dev/null
}

# Installs the Kubernetes validator, and with it PyYAML, in $venv.
venv=$target/packaging-venv
need_venv() {
    "$venv/bin/kubernetes-validate" --help &> /dev/null && return
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" -q --disable-pip-version-check install --no-cache-dir 'kubernetes-validate>=1.30'
}

# await COMMAND... repeats a command until it succeeds.
await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "timed out: $*"
        sleep 0.1
    done
}

# Starts app.c as another user, as pid $app, and deletes its file.
start_app() {
    cc -O1 "$top/packaging/checks/app.c" -o "$work/app"
    chmod 755 "$work/app"
    setpriv --reuid 65534 --regid 65534 --clear-groups "$work/app" &
    app=$!
    await test "/proc/$app/exe" -ef "$work/app"
    rm "$work/app"
}

stop_app() {
    [[ $app ]] || return 0
    kill "$app" 2> /dev/null || true
    wait "$app" || true
    rm -f "/tmp/perf-$app.map"
    app=
}

# main_job PROGRAM: stock perf names a deleted program after `inject`, and not before.
main_job() {
    need perf:linux-perf cc:gcc
    local -x HOME
    HOME=$(mktemp -d "$work/home.XXXXXX")
    cd "$HOME"
    start_app
    "$1" --pid "$app"
    grep -q " $known\$" "/tmp/perf-$app.map" || fail "the map has no $known"
    perf record -q -e cpu-clock -p "$app" -o perf.data -- sleep 1
    stop_app
    perf report --stdio > before 2> /dev/null
    grep -q '% *app ' before || fail "perf took no samples"
    if grep -q "$known" before; then fail "perf has the name without inject"; fi
    "$1" inject -i perf.data --in-place
    perf report --stdio > after
    grep -m1 "$known" after || fail "perf has no name after inject"
    cd "$top"
    ok "perf names a deleted program with $1"
}

# bundle DIR FILTER [JQ-OPTION]... makes an OCI bundle that has only the static binary and /proc,
# and no capabilities. The jq filter adds the rest.
bundle() {
    install -D "$target/static/perfmap-gen" "$1/rootfs/perfmap-gen"
    jq -n "${@:3}" '{
        ociVersion: "1.0.2",
        root: {path: "rootfs", readonly: true},
        process: {cwd: "/", user: {uid: 0, gid: 0}, env: ["PATH=/"], noNewPrivileges: true, capabilities: {}},
        mounts: [{destination: "/proc", type: "proc", source: "proc"}],
        linux: {namespaces: [{type: "mount"}, {type: "network"}, {type: "ipc"}, {type: "uts"}]}
    } | '"$2" > "$1/config.json"
}
