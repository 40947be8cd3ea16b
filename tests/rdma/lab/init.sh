#!/bin/busybox sh
# The guest's first process: turns the host's files into a root, adds rxe0, starts the agent.
# The LAB_* variables come from the kernel's command line.
/bin/busybox --install -s /bin
export PATH=/bin
set -eu
# Ends QEMU at once, and without a panic's backtrace pushing the error off the console's tail.
trap 'reboot -f' EXIT

for module in /modules/*; do
    insmod "$module"
done

# cache=loose never asks the host about a file twice. The cache dies with the guest.
options=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /changes /guest
mount -t 9p -o "$options,ro,cache=loose,noxattr" host /host
mount -t tmpfs changes /changes
mkdir -m 755 /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /guest

mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t devtmpfs dev /guest/dev
mkdir /guest/dev/shm
mount -t tmpfs shm /guest/dev/shm
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr

# Uncached, so that the host and the other guest see every write.
mkdir -p "/guest$LAB_SHARED"
mount -t 9p -o "$options,cache=none" shared "/guest$LAB_SHARED"

# Busybox's ip cannot do all of this, so the host's iproute2 does.
iproute2() {
    chroot /guest /usr/bin/env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"
}
hostname "$LAB_NAME"
echo "$LAB_ADDRESS $LAB_NAME" >>/guest/etc/hosts
ip link set lo up
[ -e /guest/sys/class/net/eth0 ] || iproute2 ip link add eth0 type dummy
ip address add "$LAB_ADDRESS/24" dev eth0
ip link set eth0 mtu 9000 up
# RoCE expects a lossless link, and Soft-RoCE queues the answer to a READ faster than the link
# drains. The default queue would drop packets, and large READs would spend their time on retries.
iproute2 tc qdisc replace dev eth0 root pfifo limit 1000000
iproute2 rdma link add rxe0 type rxe netdev eth0
chmod 666 /guest/dev/infiniband/*

# A shell stays as process 1 to reap orphans. The agent only ends when the host is gone or it
# has crashed, and the guest then ends too.
exec switch_root /guest /bin/sh -c '"$@"; echo b >/proc/sysrq-trigger' init \
    "$LAB_PYTHON" -I -S "$LAB_AGENT"
