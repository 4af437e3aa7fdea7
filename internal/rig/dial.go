package rig

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/testbed"
)

// A Network joins a bubble's processes to a listener, for tests of whole dials. As with
// the kernel's TCP, a dial connects at once, whether or not the server is running.
type Network struct {
	b *Bubble

	mu       sync.Mutex
	listener *testbed.SocketListener
	accepted []*testbed.Socket
	paused   bool
	delay    time.Duration
}

// NewNetwork leads the dials of the given processes to the bubble's listener.
func (b *Bubble) NewNetwork(clients ...*Process) *Network {
	n := &Network{b: b, listener: b.Sockets}
	for _, p := range clients {
		hooks.SetSockets(p.Transport, n.connect)
	}
	return n
}

// DeadAddress is a host that never answers. Any other address leads to the listener.
const DeadAddress = "dead:1"

func (n *Network) connect(ctx context.Context, address string) (net.Conn, error) {
	if address == DeadAddress {
		<-ctx.Done()
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	own, accepted := testbed.Sockets(n.b.TCPLatency + n.delay)
	n.delay = 0
	accepted.Pause(n.paused)
	n.accepted = append(n.accepted, accepted)
	go n.listener.Queue(accepted)
	return n.b.Clock.patient(testbed.HalfClosable{Socket: own}), nil
}

// DelayNext adds to the latency of the next socket.
func (n *Network) DelayNext(by time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delay = by
}

// Replace leads later dials to a new listener, which it returns.
func (n *Network) Replace() *testbed.SocketListener {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listener = testbed.NewSocketListener()
	return n.listener
}

// PauseServer is [Process.Pause] for the server, and for the sockets that it has yet to accept.
func (n *Network) PauseServer(on bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.paused = on
	n.b.Server.Pause(on)
	for _, s := range n.accepted {
		s.Pause(on)
	}
}

// Sockets counts the TCP connections that dials have made.
func (n *Network) Sockets() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.accepted)
}
