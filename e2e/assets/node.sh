#!/bin/sh
# The first process of a real node, inside its own network, mount, UTS and PID namespaces.
# Ending it is a power cut. It runs in the node's folder, with NAME, ADDRESS and GATEWAY set.
set -eu
here=$PWD
hostname "$NAME"

# Makes in $1 the nodes that the file $2 lists, each as path, major and minor.
make_devices() {
    while read -r path major minor; do
        mkdir -p "$(dirname "$1/$path")"
        mknod -m 666 "$1/$path" c "$major" "$minor"
    done < "$2"
}
make_dev() {
    mount -t tmpfs -o mode=755 dev "$1"
    printf 'null 1 3\nzero 1 5\nfull 1 7\nrandom 1 8\nurandom 1 9\nkmsg 1 11\ntty 5 0\n' > base.nodes
    make_devices "$1" base.nodes
    mkdir "$1/pts" "$1/shm" "$1/mqueue"
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$1/pts"
    ln -s pts/ptmx "$1/ptmx"
    ln -s /proc/self/fd "$1/fd"
}
# Lays the files of $1 over the machine's /usr, at $2, with the simulated hardware beside them.
lay_usr() {
    mkdir -p "$1/usr/sim"
    mount -t overlay -o "lowerdir=$1/usr:/usr" usr "$2"
    mount --bind root/usr/sim "$2/sim"
}

mkdir -p disk/lib disk/log
mount --bind disk/lib /var/lib
mount --bind disk/log /var/log
mount -t tmpfs -o mode=755 run /run
mount -t overlay -o "lowerdir=$here/root/etc:/etc" etc /etc
make_dev /dev
make_devices /dev gaudi.nodes
if [ -d driver ]; then
    # As NVIDIA's driver container leaves it: a root of its own, with its own device nodes.
    root=/run/nvidia/driver
    mkdir -p $root/usr $root/dev $root/etc
    lay_usr "$here/driver" $root/usr
    for folder in bin lib lib64; do ln -s usr/$folder $root/$folder; done
    touch $root/etc/hosts
    make_dev $root/dev
    make_devices $root/dev nvidia.nodes
else
    make_devices /dev nvidia.nodes
fi
lay_usr "$here/root" /usr

# The kubelet writes these. Files that hold its values keep the machine's own as they are.
mkdir -p sysctl
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=sysctl/$(basename "${setting%=*}")
    echo "${setting#*=}" > "$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

until ip link show eth0 > /dev/null 2>&1; do sleep 0.05; done
ip link set lo up
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 up
ip route add default via "$GATEWAY"

containerd --config containerd.toml >> containerd.log 2>&1 &
until ctr version > /dev/null 2>&1; do sleep 0.05; done
for image in ../images/*.tar; do ctr --namespace k8s.io images import "$image" > /dev/null; done

# As under systemd, a kubelet that ends is started again.
while :; do
    kubelet --config kubelet.json --kubeconfig ../admin.kubeconfig --hostname-override "$NAME" --node-ip "$ADDRESS" >> kubelet.log 2>&1 &
    echo $! > /run/kubelet.pid
    wait $! || sleep 0.2
done
