# Records one seed's workload, and leaves what stock perf and `report` print in files for the test to judge.
#
# It is the first process of a pid and mount namespace, so all that it starts ends with it. The workload drives it:
# each step `ask,REQUEST` arrives as a line on the pipe `requests`, and the workload waits for a line on `answers`.
set -e -o pipefail
. ./setup.sh
export BUILDS LISTING
mount -t tmpfs none /tmp
# No sample is in the kernel, and reading its symbols would be a third of a run's cost.
mount --bind /dev/null /proc/kallsyms
mkfifo requests answers attached detach
mkdir -p app rootfs/app

# The workload's files, as the host sees them.
files=rootfs/app
if [ $PLACE = Host ]; then files=app; fi

change_files() {
  (cd $1 && "$CHANGE_FILES" $2)
}

# Writes the script `start`, which becomes the workload or its container.
prepare_workload() {
  local command="./app0 $WORKLOAD"
  if ! $RANDOMIZES_ADDRESSES; then command="setarch -R $command"; fi
  case $PLACE in
    Host) command="env -C app $command" ;;
    Container)
      change_files app "$DECOYS"
      command="unshare --fork --pid --mount-proc sh -ec 'mount -t tmpfs none /tmp; mount --bind rootfs/app app; cd app; exec $command'" ;;
    Gvisor)
      cp -L --parents $(ldd "$CHANGE_FILES" | grep -o '/lib[^ ]*') rootfs
      # With no overlay and something in /tmp, the guest's files are the host's, and so are its JIT's lists.
      mkdir rootfs/tmp
      touch rootfs/tmp/keep
      local overlay=
      if [[ $($RUNSC flags 2>&1) = *overlay2* ]]; then overlay=--overlay2=none; fi
      # perf puts its own directory first on the path, and that may have another runsc.
      command="$(command -v $RUNSC) --root=$PWD/state --network=none --ignore-cgroups $overlay"
      # Seeds run at once, and gVisor names a socket after the sandbox, so each needs a name of its own.
      command+=" run --bundle $PWD $(basename $PWD)" ;;
  esac
  change_files $files "$INSTALL"
  echo "echo \$\$ > workload.pid; exec $command < answers > requests 2>> workload.log" > start
}

# The wrapper starts perf itself, so a script in perf's place tells us which process to stall.
prepare_perf() {
  export PERF=$PWD/noting-perf
  printf '#!/bin/sh\nif [ "$1" = record ]; then echo $$ > recorder.pid; fi\nexec %s "$@"\n' "$STOCK_PERF" > $PERF
  chmod +x $PERF
}

family() {
  echo $1
  for child in $(cat /proc/$1/task/*/children 2> /dev/null); do family $child; done
}

# All of the workload's processes, for stock perf's -p.
all_pids() {
  family $(< workload.pid) | paste -s -d,
}

# The same for our own commands, to which a sentry stands for its sandbox.
selected_pids() {
  if [ $PLACE = Gvisor ]; then pgrep -o -f '^runsc-sandbox'; else all_pids; fi
}

# Runs a command of ours, and notes its pid so that it can be stalled.
noted() {
  sh -c 'echo $$ > ours.pid; exec perfmap-gen "$@"' sh "$@"
}

# The arguments say what to record.
record() {
  local sampling="-e cpu-clock:u -F 10000"
  if $LOSES_RECORDS; then
    sampling+=" -m 1"
  elif [[ $ROUTE = *Pipe ]]; then
    # With a large buffer, nothing would enter the pipe before the end.
    sampling+=" -m 4"
  fi
  local options="-q --no-bpf-event $sampling $PERF_OPTION"
  case $ROUTE in
    Wrapper | Pack) noted perf record $options -o fixed.data "$@" ;;
    WrapperPipe) noted perf record $options -o - "$@" > fixed.data ;;
    Record) noted record $sampling -o fixed.data "$@" ;;
    Pipe) $PERF record $options -o - "$@" | tee perf.data | noted inject -i - -o - > fixed.data ;;
    Watch | InjectLive | InjectLater) $PERF record $options -o perf.data "$@" ;;
  esac
}

start_watch() {
  touch watch.log
  perfmap-gen watch --all 2> watch.log &
  watcher=$!
  echo $watcher > ours.pid
  until grep -q watching watch.log; do
    kill -0 $watcher
    sleep 0.01
  done
}

attach() {
  local pids
  case $ROUTE in
    Wrapper | WrapperPipe | Record | Pack) pids=$(selected_pids) ;;
    *) pids=$(all_pids) ;;
  esac
  record -p $pids -- sh -c 'echo > attached; read line < detach' &
  recorder=$!
  read -r < attached
}

stall() {
  stalled=$(cat "$@" 2> /dev/null || true)
  kill -STOP $stalled
}

list_samples() {
  $STOCK_PERF script -G --ns -F comm,pid,time,ip,sym,dso -i $1
}

# The first argument is a recording, and the second ends the names of the files that we leave.
read_result() {
  list_samples $1 > perf$2.txt
  perfmap-gen report --format json -i $1 > report$2.json
}

# Stock perf reads the untouched recording, and the entries that we have put in its cache are hidden from it. So are the
# system's debug files: perf 6 crashes if it finds one by a recorded build ID but not its binary, as for a guest's libc.
read_untouched() {
  local hidden=home/.debug/perfmap-gen
  mkdir -p $hidden
  if [ -d /usr/lib/debug ]; then hidden+=" /usr/lib/debug"; fi
  for directory in $hidden; do mount -t tmpfs none $directory; done
  list_samples perf.data > stock.txt
  umount $hidden
}

inject() {
  read_untouched
  perfmap-gen report --format json -i perf.data > report-untouched.json
  perfmap-gen inject --mode $INJECT_MODE -i perf.data -o fixed.data
  read_result fixed.data
}

finish_recording() {
  wait $recorder
  case $ROUTE in
    Wrapper)
      read_result fixed.data
      perfmap-gen inject --undo -i fixed.data -o perf.data
      read_untouched ;;
    Pipe)
      read_result fixed.data
      read_untouched ;;
    Record | WrapperPipe) read_result fixed.data ;;
  esac
}

answer() {
  case $1 in
    attach) attach ;;
    detach) echo > detach; finish_recording ;;
    inject) inject ;;
    scan) perfmap-gen --pid $(selected_pids) ;;
    stall-recorder) if [ $ROUTE = Record ]; then stall ours.pid; else stall recorder.pid; fi ;;
    stall-all) stall ours.pid recorder.pid ;;
    resume) kill -CONT $stalled ;;
  esac
}

prepare_workload
prepare_perf
if [ $ROUTE = Watch ]; then start_watch; fi

exec 3<> answers
if [ $START = Launch ]; then
  record -- sh start &
  recorder=$!
else
  sh start &
  workload=$!
fi
while read -r request <&4; do
  answer $request
  last_request=$request
  echo >&3
done 4< requests

# Only a workload that has taken all of its steps asks for nothing.
test "$last_request" = nothing
if [ $START = Launch ]; then finish_recording; else wait $workload; fi
if [ $ROUTE = Watch ]; then
  kill $watcher
  wait $watcher
fi

change_files $files "$AFTERMATH"
case $ROUTE in
  Watch | InjectLater) inject ;;
  Pack)
    perfmap-gen pack -i fixed.data -o pack.tar
    export HOME=$PWD/other-home
    mkdir $HOME
    mount -t tmpfs none /tmp
    perfmap-gen report --format json -i pack.tar > report.json
    perfmap-gen unpack pack.tar -o unpacked.data
    list_samples unpacked.data > perf.txt ;;
  *) read_result fixed.data -later ;;
esac
