package shm

import "errors"

var (
	// ErrUnavailable is the cause when the system lacks something that the link needs, or forbids it.
	ErrUnavailable = errors.New("shared memory is not available")

	// ErrShortage is the cause when the process has run out of memory or descriptors.
	ErrShortage = errors.New("there is no room for more shared memory")

	// ErrElsewhere is the cause when the peer cannot be reached by an abstract socket.
	ErrElsewhere = errors.New("the peer is on another host, or in another network namespace")
)

// SecretSize is the length of an invitation's name, and of its token.
const SecretSize = 16
