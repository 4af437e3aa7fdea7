//go:build linux && cgo

package verbs

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Soft-iWARP makes a blocking TCP connection inside rdma_connect. On a path that drops
// packets that holds a thread, an id and a queue pair for two minutes. So few such
// calls run at once, one that gets no prompt answer is interrupted, and its caller
// then waits for the port to answer an ordinary connection, which takes no thread.
const (
	maxSiwConnects = 4

	// An rdma_connect is first given siwPatience, and twice as long each time that the
	// port answers and the call still does not return.
	siwPatience    = 250 * time.Millisecond
	maxSiwPatience = 4 * time.Second

	// knockFor is short, so that a path that heals does not wait for TCP's back-off.
	knockFor = 2 * time.Second
)

var siwConnects = make(chan struct{}, maxSiwConnects)

// errNoAnswer says that an rdma_connect was interrupted. The id can be used again.
var errNoAnswer = errors.New("no answer yet")

// connectBlocks reports whether the id is on soft-iWARP.
func (c *cmID) connectBlocks() bool {
	if !c.iwarp() {
		return false
	}
	defer c.enter(cmLane).leave()
	var attr C.struct_ibv_device_attr
	return C.ibv_query_device(c.id.verbs, &attr) != 0 || attr.vendor_id == siwVendor
}

// connectSiw calls connect until it has an answer, or ctx ends.
func (c *cmID) connectSiw(ctx context.Context, connect func() error) error {
	peer := joinSiwPeer(c.remote)
	defer peer.leave()
	if !take(ctx, peer.turn) {
		return ctx.Err()
	}
	defer func() { <-peer.turn }()

	for patience := siwPatience; ; patience = min(2*patience, maxSiwPatience) {
		// Only a peer that has answered may queue for long, so dead ones cannot crowd it out.
		if peer.silent || !takeWithin(ctx, siwConnects, siwPatience) {
			c.knockUntilAnswered(ctx)
			if !take(ctx, siwConnects) {
				return ctx.Err()
			}
		}
		attempt, cancel := context.WithTimeout(ctx, patience)
		err := c.interruptibly(attempt, connect)
		cancel()
		<-siwConnects
		peer.silent = errors.Is(err, errNoAnswer)
		if !peer.silent {
			return err
		}
	}
}

// take waits for a place, and reports whether it got one before ctx ended.
func take(ctx context.Context, places chan<- struct{}) bool {
	if ctx.Err() != nil {
		return false
	}
	select {
	case places <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func takeWithin(ctx context.Context, places chan<- struct{}, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return take(ctx, places)
}

// interruptibly calls connect, and ends it with errNoAnswer when ctx ends.
//
// A signal ends the kernel's wait, but Go's handlers have the system call made again.
// So librdmacm is given a duplicate of the channel's descriptor for this one call.
// Before the signal is sent, that is replaced by one on which the new call must fail.
func (c *cmID) interruptibly(ctx context.Context, connect func() error) error {
	inert, err := openInert()
	if err != nil {
		return err
	}
	defer discard(inert)
	shared := c.id.channel
	fd, err := unix.FcntlInt(uintptr(shared.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer discard(fd)
	own := (*C.struct_rdma_event_channel)(C.malloc(C.sizeof_struct_rdma_event_channel))
	defer C.free(unsafe.Pointer(own))
	own.fd = C.int(fd)
	c.id.channel = own
	defer func() { c.id.channel = shared }()

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, signalled := unix.Gettid(), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(signalled)
		// Should either fail, the call runs its course.
		_ = unix.Dup3(inert, fd, unix.O_CLOEXEC)
		_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG) // Go sends itself this one all the time.
	})
	err = connect()
	interrupted := !stop()
	if interrupted {
		<-signalled
	}
	if interrupted && errors.Is(err, syscall.EBADF) || errors.Is(err, syscall.EINTR) {
		return errNoAnswer
	}
	return err
}

// knockUntilAnswered returns when the peer's port takes or refuses a TCP connection, or
// when ctx ends. Whatever else goes wrong is left for rdma_connect to report.
//
// The connection stays open for a while, because soft-iWARP's listeners can come to
// harm when one closes before they have accepted it.
func (c *cmID) knockUntilAnswered(ctx context.Context) {
	c.dropKnock()
	from := netip.AddrPortFrom(c.LocalAddr().Addr(), 0)
	dialler := net.Dialer{Timeout: knockFor, LocalAddr: net.TCPAddrFromAddrPort(from)}
	for ctx.Err() == nil {
		knock, err := dialler.DialContext(ctx, "tcp", c.remote.String())
		if err == nil {
			c.knock = knock
			time.AfterFunc(knockFor, func() { _ = knock.Close() })
			return
		}
		var failure net.Error
		if !errors.As(err, &failure) || !failure.Timeout() {
			return
		}
	}
}

func (c *cmID) dropKnock() {
	if c.knock != nil {
		_ = c.knock.Close() // Its timer may have closed it.
	}
}

// A siwPeer is an address that is being connected to. Its callers go one at a time, so
// a dead one costs one socket, however many wait for it.
type siwPeer struct {
	addr   netip.AddrPort
	turn   chan struct{}
	silent bool // The last rdma_connect got no answer. turn guards it.
	users  int  // siwPeers guards it.
}

var siwPeers = struct {
	sync.Mutex
	byAddr map[netip.AddrPort]*siwPeer
}{byAddr: map[netip.AddrPort]*siwPeer{}}

func joinSiwPeer(addr netip.AddrPort) *siwPeer {
	siwPeers.Lock()
	defer siwPeers.Unlock()
	peer := siwPeers.byAddr[addr]
	if peer == nil {
		peer = &siwPeer{addr: addr, turn: make(chan struct{}, 1)}
		siwPeers.byAddr[addr] = peer
	}
	peer.users++
	return peer
}

func (p *siwPeer) leave() {
	siwPeers.Lock()
	defer siwPeers.Unlock()
	p.users--
	if p.users == 0 {
		delete(siwPeers.byAddr, p.addr)
	}
}
