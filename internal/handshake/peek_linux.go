package handshake

import "golang.org/x/sys/unix"

const (
	// peerFinished is the event for a FIN that lies behind unread bytes.
	peerFinished = unix.POLLRDHUP

	// dontWait holds even if a duplicate of the descriptor has been made blocking.
	dontWait = unix.MSG_DONTWAIT
)
