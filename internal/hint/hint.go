// Package hint words the advice that depends on a port's protocol. A lost packet does
// not say who dropped it, so the advice reads as a guess.
package hint

// These are the protocols, as a port names them.
const (
	RoCEv1     = "RoCE v1"
	RoCEv2     = "RoCE v2"
	IWARP      = "iWARP"
	InfiniBand = "InfiniBand"
)

// AskDoctor follows a guess about the path to a peer that is being dialled.
const AskDoctor = `run "verbline doctor" with the peer's address`

// DeadPath guesses why a path carries nothing. protocol is empty if no port is known.
func DeadPath(protocol string) string {
	switch protocol {
	case RoCEv2:
		return "perhaps a link is down, a firewall drops UDP 4791, or the VLAN or MTU differs on the way"
	case RoCEv1:
		return "perhaps a link is down, the VLAN or MTU differs on the way, or a router lies between, which RoCE v1 cannot cross"
	case IWARP:
		return "perhaps a link is down, a firewall drops TCP on the listener's RDMA port, or the MTU differs on the way"
	case InfiniBand:
		return "perhaps a link is down, or the two ports share no fabric or partition"
	}
	return "perhaps a link is down, or the network drops RDMA packets"
}

// RefusedMove says what to look at when a device refuses a queue pair's attributes.
func RefusedMove(protocol string) string {
	switch protocol {
	case RoCEv1, RoCEv2:
		return "check the GID, VLAN and MTU of both ends, and the kernel's log"
	case InfiniBand:
		return "check the LID, partition and MTU of both ends, and the kernel's log"
	}
	return "see the kernel's log"
}

// BadLength guesses why one end has refused the size of the other's packets.
func BadLength(protocol string) string {
	if protocol == IWARP {
		return "see the peer's log" // Its ends agree on no MTU.
	}
	return "perhaps the MTU of the two ends differs"
}
