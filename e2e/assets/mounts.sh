# The mounts that make a real node's files. These run in the node's folder.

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
    mount -t overlay -o "lowerdir=$PWD/$1/usr:/usr" usr "$2"
    mount --bind root/usr/sim "$2/sim"
}

# As NVIDIA's driver container does with the driver in $1: a root of its own, with its own device nodes, appears at once.
start_driver_container() {
    root=/run/driver-$1
    mkdir -p $root/usr $root/dev $root/etc /run/nvidia/driver
    lay_usr "$1" $root/usr
    for folder in bin lib lib64; do ln -s usr/$folder $root/$folder; done
    touch $root/etc/hosts
    make_dev $root/dev
    make_devices $root/dev nvidia.nodes
    mount --rbind $root /run/nvidia/driver
}

stop_driver_container() {
    umount --lazy /run/nvidia/driver
}
