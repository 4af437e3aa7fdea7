//go:build linux && cgo

package verbs

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// manyAddresses is the size from which the address table is worth a descriptor to keep.
const manyAddresses = 256

// An addressTable spares a host with many addresses from reading them all each time. It
// keeps them until the kernel announces a change.
type addressTable struct {
	mu      sync.Mutex
	kept    []AddressGroup // It is nil while there is no subscription.
	changes int            // This netlink socket is readable once kept is out of date.
}

var addresses addressTable

func (t *addressTable) read() ([]AddressGroup, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.kept != nil {
		_, err := unix.Read(t.changes, make([]byte, 1))
		if errors.Is(err, unix.EAGAIN) {
			return t.kept, nil
		}
		discard(t.changes)
		t.kept = nil
	}

	defer hostLane.enter("").leave()
	changes, watchErr := subscribeToAddresses() // It comes first, so that no change is missed.
	groups, err := hostAddresses()
	count := 0
	for _, group := range groups {
		count += len(group.Addrs)
	}
	switch {
	case watchErr != nil:
	case count >= manyAddresses:
		t.kept, t.changes = groups, changes
	default:
		discard(changes)
		if IsShortage(err) {
			return hostAddresses() // The subscription may have taken the last descriptor.
		}
	}
	return groups, err
}

func subscribeToAddresses() (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return -1, err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		discard(fd)
		return -1, err
	}
	return fd, nil
}
