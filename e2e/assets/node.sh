#!/bin/sh
# The first process of a real node, inside its own network, mount, UTS and PID namespaces.
# Ending it is a power cut. It runs in the node's folder, with NAME, ADDRESS, GATEWAY and KUBELET_ROOT set.
set -eu
here=$PWD
hostname "$NAME"

. "$(dirname "$0")/mounts.sh"

mkdir -p disk/lib disk/log
mount --bind disk/lib /var/lib
mount --bind disk/log /var/log
mount -t tmpfs -o mode=755 run /run
mount -t overlay -o "lowerdir=$here/root/etc:/etc" etc /etc
make_dev /dev
make_devices /dev gaudi.nodes
if [ -d driver ]; then
    start_driver_container driver
    cp -r cdi /run/
else
    make_devices /dev nvidia.nodes
fi
if [ -d root/home ]; then
    mount -t overlay -o "lowerdir=$here/root/home:/home" home /home
    mount --bind root/usr/sim /home/kubernetes/sim
fi
lay_usr root /usr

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
    kubelet --config kubelet.json --root-dir "$KUBELET_ROOT" --kubeconfig ../admin.kubeconfig --hostname-override "$NAME" --node-ip "$ADDRESS" >> kubelet.log 2>&1 &
    echo $! > /run/kubelet.pid
    wait $! || sleep 0.2
done
