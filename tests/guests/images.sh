# shellcheck shell=bash
# Debian's packages as directories, a disk made of those, and QEMU to boot it.

# unpack NAME VARIANT SUITE ARCH PACKAGE,... makes the directory $tools/NAME, once.
unpack() {
  [[ ! -d $tools/$1 ]] || return 0
  rm -rf "${tools:?}/$1.part"
  unshare --mount mmdebstrap --quiet --variant="$2" --architectures="$4" --include="$5" --skip=check/qemu \
    --aptopt='APT::Sandbox::User "root"' "$3" "$tools/$1.part" "deb $mirror $3 main"
  rm -rf "$tools/$1.part"/usr/share/{doc,man,locale,perl}
  mv "$tools/$1.part" "$tools/$1"
}

# new_disk ROOT KERNEL: ROOT with $work/lab as /lab, and a few of KERNEL's modules in /lab/ko.
new_disk() {
  kernel=$(echo "$tools/$2"/boot/vmlinuz-*)
  mkdir -p "$work/lab/ko"
  cp tests/guests/inside/* "$work/lab"
  for module in af_alg algif_hash wp512 md4 rmd160; do
    find "$tools/$2" -name "$module.ko" -exec cp {} "$work/lab/ko" \;
  done
  cp -al "$tools/$1" "$work/root"
  [[ $1 == node ]] || rm -rf "$work"/root/{boot,lib/modules}
  mkdir -p "$work"/root/{proc,sys,dev,tmp,root,run}
  mv "$work/lab" "$work/root"
  mke2fs -q -t ext4 -E lazy_itable_init=1 -d "$work/root" "$work/disk" 6G > /dev/null
  rm -rf "$work/root"
}

# boot SCRIPT [KERNEL-OPTION]... runs a script of inside/ as the guest's first process.
boot() {
  local qemu=(qemu-system-x86_64 -cpu qemu64,+rdrand) console=ttyS0 started=$SECONDS
  [[ $kernel != *arm64 ]] || qemu=(qemu-system-aarch64 -machine virt -cpu cortex-a72) console=ttyAMA0
  # An emulated kernel sometimes hangs before its first process. No check has run by then, so it may start again.
  for _ in 1 2 3; do
    : > "$work/serial"
    timeout 1800 "${qemu[@]}" -accel tcg,thread=multi -smp 2 -m 3G -display none -nic none -no-reboot -serial stdio \
      -drive "file=$work/disk,format=raw,if=none,id=disk,cache=unsafe" -device nvme,drive=disk,serial=lab -kernel "$kernel" \
      -append "root=/dev/nvme0n1 rw rootwait console=$console loglevel=1 panic=-1 init=/lab/init CHECKS=$*" \
      < /dev/null >> "$work/serial" &
    for _ in {1..120}; do
      if grep -q booted "$work/serial"; then break 2; fi
      kill -0 $! 2> /dev/null || break
      sleep 1
    done
    echo "== the kernel did not reach its first process"
    kill $! 2> /dev/null || true
    wait $! || true
  done
  tail -n +1 -f --pid=$! "$work/serial" | sed -u 's/\r//' | tee "$work/console"
  grep -q '^all passed' "$work/console" || fail "$1"
  echo "== $1 took $((SECONDS - started)) s"
}

# Copies a file from the guest's /lab.
fetch() { debugfs -R "dump /lab/$1 $work/$1" "$work/disk" 2> /dev/null; }
