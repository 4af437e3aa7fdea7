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
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Soft-iWARP makes a blocking TCP connection inside rdma_connect. On a path that drops
// packets that holds a thread, an id and a queue pair for two minutes. So few such
// calls run at once, one whose port has proved silent is interrupted, and its caller
// then knocks at the port with ordinary connections, which take no thread.
//
// A connection that closes before soft-iWARP has accepted it ends that listener for good.
// So neither a call nor a knock is cut short while the port answers, whatever the context,
// and a call runs on a thread that gets no stray signal.
const (
	maxSiwConnects = 4

	// siwPatience is how long a call runs before its port is tried, and how long that takes.
	siwPatience = 250 * time.Millisecond

	// knockFor is short, so that a path that heals does not wait for TCP's back-off.
	knockFor = time.Second

	// holdKnock is how long a listener is given to accept a knock.
	holdKnock = 3 * time.Second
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
	defer useContext(c.id.verbs)()
	var attr C.struct_ibv_device_attr
	return C.ibv_query_device(c.id.verbs, &attr) != 0 || attr.vendor_id == siwVendor
}

// connectSiw calls connect until it has an answer, or ctx ends.
func (c *cmID) connectSiw(ctx context.Context, connect *cmCall) error {
	peer := joinSiwPeer(c.remote)
	defer peer.leave()
	if !take(ctx, peer.turn) {
		return ctx.Err()
	}
	defer func() { <-peer.turn }()

	from := c.LocalAddr().Addr()
	for {
		// Only a peer that has answered may queue for long, so dead ones cannot crowd it out.
		if peer.silent || !takeWithin(ctx, siwConnects, siwPatience) {
			awaitAnswer(ctx, from, c.remote)
			if !take(ctx, siwConnects) {
				return ctx.Err()
			}
		}
		attempt, stop := untilSilent(from, c.remote)
		err := c.channel.do(func(f *cmFile) error { return c.interruptibly(attempt, f, connect) })
		stop()
		<-siwConnects
		peer.silent = errors.Is(err, errNoAnswer)
		if !peer.silent {
			return err
		}
	}
}

// awaitAnswer knocks until the port answers. If ctx ends first, it leaves the last knock
// to finish by itself.
func awaitAnswer(ctx context.Context, from netip.Addr, to netip.AddrPort) {
	for results, silent := make(chan bool, 1), true; silent && ctx.Err() == nil; {
		go func() { results <- isSilent(from, to, knockFor) }()
		select {
		case silent = <-results:
		case <-ctx.Done():
		}
	}
}

// untilSilent returns a context that ends if it lasts, and the port then proves silent.
func untilSilent(from netip.Addr, to netip.AddrPort) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	watch := time.AfterFunc(siwPatience, func() {
		defer cancel()
		for ctx.Err() == nil && !isSilent(from, to, siwPatience) {
			select {
			case <-ctx.Done():
			case <-time.After(knockFor):
			}
		}
	})
	return ctx, func() {
		watch.Stop()
		cancel()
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
func (c *cmID) interruptibly(ctx context.Context, f *cmFile, connect *cmCall) error {
	if !c.channel.holds(c.id) {
		return syscall.ENODEV
	}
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

	thread, signalled := new(int32), make(chan struct{})
	connect.thread = (*C.int32_t)(thread)
	stop := context.AfterFunc(ctx, func() {
		defer close(signalled)
		// Should either fail, the call runs its course.
		_ = unix.Dup3(inert, fd, unix.O_CLOEXEC)
		if tid := atomic.LoadInt32(thread); tid != 0 {
			_ = unix.Tgkill(os.Getpid(), int(tid), unix.SIGURG) // Go's handler ignores it.
		}
	})
	err = c.callOn(f, connect)
	interrupted := !stop()
	if interrupted {
		<-signalled
	}
	if interrupted && errors.Is(err, syscall.EBADF) || errors.Is(err, syscall.EINTR) {
		return errNoAnswer
	}
	return err
}

// isSilent knocks at a port, and reports whether that neither took nor refused the
// connection in time. Whatever else goes wrong is left for rdma_connect to report.
func isSilent(from netip.Addr, to netip.AddrPort, within time.Duration) bool {
	// On a loaded host the dial may time out although it has connected, and it then closes
	// its descriptor. A duplicate keeps the connection open in any case.
	kept := -1
	dialler := net.Dialer{Timeout: within, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
	dialler.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { kept, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
		return errors.Join(controlErr, err)
	}
	knock, err := dialler.Dial("tcp", to.String())
	if err == nil {
		_ = knock.Close() // Nothing was written.
	}
	if kept < 0 {
		return false
	}
	if _, unconnected := unix.Getpeername(kept); unconnected == nil {
		time.AfterFunc(holdKnock, func() { discard(kept) })
		return false
	}
	discard(kept)
	var failure net.Error
	return errors.As(err, &failure) && failure.Timeout()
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
