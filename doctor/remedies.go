package doctor

import (
	"strings"

	"github.com/verbline/verbline/internal/hint"
)

// Every cause is made here, by newDiagnosis. A test finds them by that name, and
// holds docs/troubleshooting.md to them.
func newDiagnosis(cause string, remedies ...Remedy) diagnosis { return diagnosis{cause, remedies} }

func shell(lines ...string) Remedy      { return Remedy{"shell", strings.Join(lines, "\n")} }
func systemd(lines ...string) Remedy    { return Remedy{"systemd", strings.Join(lines, "\n")} }
func docker(lines ...string) Remedy     { return Remedy{"docker", strings.Join(lines, "\n")} }
func kubernetes(lines ...string) Remedy { return Remedy{"kubernetes", strings.Join(lines, "\n")} }

var (
	dockerDevices     = docker("docker run --device /dev/infiniband --network host --ulimit memlock=-1 ...")
	kubernetesDevices = kubernetes(
		"Run an RDMA device plugin on the node, and ask for its resource in the container's resources.limits.",
		"Set hostNetwork: true, or give the pod an SR-IOV or macvlan interface on the RDMA network.")
	systemdDevices = systemd(
		"In [Service], set PrivateDevices=no. If the unit has DevicePolicy= or DeviceAllow=, add:",
		"  DeviceAllow=char-infiniband_verbs rw",
		"  DeviceAllow=/dev/infiniband/rdma_cm rw")
	kubernetesImage = kubernetes("Install them in the pod's image: the node's are not used.")
)

func badSetting() diagnosis {
	return newDiagnosis("bad_setting", shell("Correct the setting that is named. To list the variables: env | grep ^VERBLINE_"))
}

func disabled() diagnosis {
	return newDiagnosis("disabled",
		shell("unset VERBLINE_MODE, and leave Config.Mode at Auto."),
		systemd("Take VERBLINE_MODE out of the unit's Environment= and EnvironmentFile=."),
		docker("Take VERBLINE_MODE out of the image's ENV and of docker run -e."),
		kubernetes("Take VERBLINE_MODE out of the container's env and envFrom."))
}

func noSharedMemory() diagnosis {
	return newDiagnosis("no_shared_memory",
		shell("Leave the mode at Auto, and run on Linux 5.1 or later with memfd_create and Unix sockets allowed."),
		systemd("Allow AF_UNIX in RestrictAddressFamilies=, and memfd_create and fallocate in SystemCallFilter=."),
		docker("Allow memfd_create and fallocate in the seccomp profile. Two containers must share a network: --network container:NAME."),
		kubernetes("Allow memfd_create and fallocate in the seccomp profile. Put both ends in one pod, or give both hostNetwork: true."))
}

func notLinux() diagnosis {
	return newDiagnosis("not_linux", shell("Run the program on Linux for RDMA. Here it works over TCP."))
}

func noCgo() diagnosis {
	return newDiagnosis("no_cgo",
		shell("Install a C compiler, and build again: CGO_ENABLED=1 go build", "No RDMA headers are needed."),
		docker("Build with ENV CGO_ENABLED=1, and run in an image that has a C library, such as debian: not scratch."))
}

func staticLink() diagnosis {
	return newDiagnosis("static_link",
		shell("Build again without -static in -extldflags. The program then needs only the C library to start."),
		docker("Run it in an image that has a C library, such as debian: not scratch."))
}

func rdmaCgroup() diagnosis {
	return newDiagnosis("rdma_cgroup",
		shell("Compare rdma.max with rdma.current, in the cgroup that /proc/self/cgroup names and in those above it.",
			"Each process needs an hca_handle of 2 on each device. To lift both limits:",
			"  echo DEVICE hca_handle=max hca_object=max | sudo tee /sys/fs/cgroup/GROUP/rdma.max"),
		docker("Raise hcaHandles and hcaObjects in linux.resources.rdma of the container's OCI configuration."))
}

func noLibrary() diagnosis {
	return newDiagnosis("no_library",
		shell("Debian, Ubuntu: sudo apt-get install libibverbs1 librdmacm1 ibverbs-providers",
			"Fedora, RHEL:   sudo dnf install libibverbs librdmacm"),
		docker("RUN apt-get update && apt-get install -y libibverbs1 librdmacm1 ibverbs-providers"),
		kubernetesImage)
}

func noProvider() diagnosis {
	return newDiagnosis("no_provider",
		shell("Debian, Ubuntu: sudo apt-get install ibverbs-providers",
			"Fedora, RHEL:   sudo dnf reinstall libibverbs",
			"If the providers are there, they may be too old for the device. To see what loads: VERBS_LOG_LEVEL=4 ibv_devices"),
		docker("RUN apt-get update && apt-get install -y ibverbs-providers"),
		kubernetesImage)
}

func noDevice(netdev string) diagnosis {
	return newDiagnosis("no_device",
		shell("If the host has an RDMA card, load its driver, such as mlx5_ib, irdma, bnxt_re or qedr.",
			"To try RDMA without a card, make a soft-RoCE device:",
			"  sudo modprobe rdma_rxe",
			"  sudo rdma link add rxe0 type rxe netdev "+netdev,
			"TCP is faster than soft-RoCE, so use that only for tests. With no device, verbline uses TCP."),
		systemd("To load a driver at boot, name it in /etc/modules-load.d/rdma.conf."),
		docker("Devices are made on the host. Then:", dockerDevices.Text),
		kubernetesDevices)
}

func wrongDevice() diagnosis {
	return newDiagnosis("wrong_device",
		shell("Correct --device, VERBLINE_DEVICE or Config.Device, or leave it out to allow every port.", "To list the ports: rdma link"))
}

func noModule(module string) diagnosis {
	return newDiagnosis("no_module",
		shell("sudo modprobe "+module),
		systemd("To load it at boot, add the line "+module+" to /etc/modules-load.d/rdma.conf."),
		docker("Load it on the host, and start the container again."),
		kubernetes("Load it on the node, and start the pod again."))
}

func noDeviceFile() diagnosis {
	return newDiagnosis("no_device_file",
		shell("Outside a container, have udev make the files again: sudo udevadm trigger --action=add"),
		systemdDevices, dockerDevices, kubernetesDevices)
}

func noPermission() diagnosis {
	return newDiagnosis("no_permission",
		shell("sudo chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm",
			"The package rdma-core has udev rules that do this at each boot."),
		systemdDevices,
		docker("Pass the files with --device, since -v does not allow their use:", dockerDevices.Text),
		kubernetes("A hostPath volume does not allow the use of a device.", kubernetesDevices.Text))
}

func noRC() diagnosis {
	return newDiagnosis("no_rc", shell("Use an InfiniBand, RoCE or iWARP device. AWS EFA is none of these, and there verbline uses TCP."))
}

func portDown(netdev string) diagnosis {
	return newDiagnosis("port_down",
		shell("sudo ip link set "+netdev+" up", "If it stays down, check the cable and the switch's port. To see the state: rdma link"),
		systemd("Start the service after the link, with Wants=network-online.target and After=network-online.target."))
}

func noSubnetManager() diagnosis {
	return newDiagnosis("no_subnet_manager",
		shell("Enable the switch's subnet manager, or on one host of the fabric: sudo apt-get install opensm"),
		systemd("sudo systemctl enable --now opensm"))
}

func noAddress(netdev string) diagnosis {
	return newDiagnosis("no_address",
		shell("sudo ip address add ADDRESS/PREFIX dev "+netdev),
		systemd("Set PrivateNetwork=no, and start the service with Wants= and After=network-online.target."),
		docker("The interface must be in the container's network: docker run --network host ..."),
		kubernetes("Set hostNetwork: true, or give the pod an SR-IOV or macvlan interface on the RDMA network."))
}

func smallMTU(netdev string) diagnosis {
	return newDiagnosis("small_mtu",
		shell("sudo ip link set "+netdev+" mtu 1500", "Use 4200 or more for RoCE's largest packets, if every switch on the path takes them."))
}

func lockLimit() diagnosis {
	return newDiagnosis("memlock",
		shell("For this shell: sudo prlimit --memlock=unlimited --pid $$",
			`For new logins, which can then use ulimit -l: add "* - memlock unlimited" to /etc/security/limits.conf.`),
		systemd("In [Service], set LimitMEMLOCK=infinity. Services ignore limits.conf."),
		docker("docker run --ulimit memlock=-1 ..."),
		kubernetes("Set LimitMEMLOCK=infinity in the unit of the node's container runtime.",
			"For a container that runs as root, IPC_LOCK in securityContext.capabilities.add is enough."))
}

func smallBudget() diagnosis {
	return newDiagnosis("budget",
		shell("Raise --max-pinned, VERBLINE_MAX_PINNED or Config.MaxPinned. Unset, the budget is at most an eighth of the cgroup's memory."),
		systemd("Raise MemoryMax=."), docker("Raise --memory."), kubernetes("Raise resources.limits.memory."))
}

func deviceFailed() diagnosis {
	return newDiagnosis("device", shell("The driver often gives its reason only in the kernel's log: sudo dmesg | tail"))
}

func noTCP() diagnosis {
	return newDiagnosis("no_tcp",
		shell("On the peer: verbline pingpong --listen :18515", "Check the name and the port, that firewalls pass it, and that lo is up."),
		docker("Run the listener with --network host."),
		kubernetes("Give the pod's own address, and allow the port in any NetworkPolicy."))
}

func plainPeer() diagnosis {
	return newDiagnosis("plain_peer", shell("Something else has that port. On the peer, with a free one: verbline pingpong --listen :18515"))
}

func incompatible() diagnosis {
	return newDiagnosis("incompatible", shell("Use one release of verbline on both ends, and see the peer's log."))
}

func proxy() diagnosis {
	return newDiagnosis("proxy",
		shell("Dial the peer's own address. If RDMA may escape the proxy's encryption and policy, set Config.BypassProxy on both ends."),
		docker("A published port is NAT: run both ends with --network host."),
		kubernetes("Dial the pod's own address, as a headless Service gives it, and keep the port out of any service mesh."))
}

func peerUnable() diagnosis {
	return newDiagnosis("peer_unable", shell("On the peer, as the listener's user and with its settings: verbline doctor"))
}

func noRoute() diagnosis {
	return newDiagnosis("no_route",
		shell("One of the peer's RDMA addresses must be reached through an RDMA interface here. To see the route: ip route get ADDRESS",
			"Both devices must speak the same protocol, and Config.Networks, if set, must hold the address."),
		docker("Run both ends with --network host."),
		kubernetes("Set hostNetwork: true on both pods, or put both on the RDMA network."))
}

func roceBlocked() diagnosis {
	return newDiagnosis("roce_blocked",
		shell("Let UDP 4791 in on both hosts, with whichever firewall they have:",
			"  sudo nft insert rule inet filter input udp dport 4791 accept",
			"  sudo firewall-cmd --add-port=4791/udp",
			"  sudo ufw allow 4791/udp",
			"Check switches' access lists and cloud security groups too, and that both ends use the same VLAN and version of RoCE."),
		docker("Run both ends with --network host, and open the port on the hosts."),
		kubernetes("Allow UDP 4791 both ways, in any NetworkPolicy and on the nodes."))
}

func iwarpBlocked() diagnosis {
	return newDiagnosis("iwarp_blocked",
		shell("Fix the listener's RDMA port with --rdma-port or Config.RDMAPort, and let that TCP port in on the peer:",
			"  sudo nft insert rule inet filter input tcp dport PORT accept"),
		docker("Run both ends with --network host, and open the port on the peer's host."),
		kubernetes("Allow that TCP port in any NetworkPolicy and on the nodes."))
}

func pathMTU() diagnosis {
	return newDiagnosis("path_mtu",
		shell("Raise the MTU of every switch on the path, or lower it on one end: sudo ip link set "+unknownInterface+" mtu 1500",
			"To find what the path takes: ping -M do -s SIZE ADDRESS"))
}

// deadPath takes a protocol with or without its version, or "" if none is known.
func deadPath(protocol string) diagnosis {
	lines := []string{"The cause is not known: " + hint.DeadPath(protocol) + ".", "See the kernel's log on both ends: sudo dmesg | tail"}
	if strings.HasPrefix(protocol, roce) {
		lines = append(lines, "Soft-RoCE may not reach itself once its link has been down. Make it anew, with rdma link delete and rdma link add.")
	}
	return newDiagnosis("path", shell(lines...))
}

func noRail() diagnosis {
	return newDiagnosis("no_rail",
		shell("Run the doctor on the peer, whose port may be down or lack an address. Then see the route from here: ip route get ADDRESS from OWN_ADDRESS",
			"If this port is not meant to reach the peer, nothing need be done. --device leaves it out."))
}

func slowRail() diagnosis {
	return newDiagnosis("slow_rail",
		shell("On both ends, compare the port's rate with the others': cat /sys/class/infiniband/*/ports/*/rate",
			"A bad cable lowers it. If the rates are equal, look for errors and congestion on the switches' ports.",
			"To keep connections off the rail, list the other ports in VERBLINE_DEVICE or Config.Device."))
}

func overload() diagnosis {
	return newDiagnosis("overload", shell("Nothing was found at fault: an end was too busy to set RDMA up. Run the check again when fewer connections are being made."))
}

func corrupted() diagnosis {
	return newDiagnosis("corrupted",
		shell("Keep this device out of use, with VERBLINE_DEVICE or VERBLINE_MODE=tcp.", "Report it, with the output of ibv_devinfo -v and sudo dmesg | tail."))
}

func noInline() diagnosis {
	return newDiagnosis("no_inline", shell("Nothing need be done: short frames are sent from registered memory, a little more slowly.",
		"This is expected on Azure's MANA. Elsewhere a newer rdma-core may help."))
}

func noWindows() diagnosis {
	return newDiagnosis("no_windows", shell("Speed is not affected. Plain keys are used, which another connected peer could guess: see docs/security.md.",
		"This is expected on Broadcom's cards. Elsewhere a newer rdma-core may help."))
}

func noRelaxedOrdering() diagnosis {
	return newDiagnosis("no_relaxed_ordering", shell("Some hosts need it to reach a card's bandwidth. A newer rdma-core and kernel may have it."))
}

func unexplained() diagnosis {
	return newDiagnosis("fell_back", shell("Run the check again on an idle host. If the warning stays, report it as docs/hardware.md says."))
}

func interrupted() diagnosis {
	return newDiagnosis("interrupted", shell("Run the check again, with more time."))
}
