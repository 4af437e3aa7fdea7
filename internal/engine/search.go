package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/path"
)

const (
	// holdTicks is how long payload waits for another rail, when the socket has no path either.
	// On a tether it would be slow, and would hold up the handshake.
	holdTicks = 8

	// kernelGivesUp is about when TCP ends a connection that has no keep-alive.
	kernelGivesUp = 15 * time.Minute
)

// Rails make a connection's tethers.
type Rails interface {
	// CanTether reports whether the peer has given any endpoint. It does not block.
	CanTether() bool

	// Tether is called without the lock. It tries each rail once, except those from the port
	// avoid. If askHost is set, it also finds out whether the peer's host answers.
	Tether(ctx context.Context, avoid link.Port, askHost bool) (link.Tether, path.Finding)
}

// A search is the part of routes that decides when to make a tether, and makes it.
type search struct {
	watch   path.Watch
	cancel  context.CancelFunc // It is set while a search is running.
	records uint64             // This many have come, by any route.
	lostBy  error              // The socket was given up for this.
	hold    int                // Payload waits for this many more slow ticks.
}

func newSearch(keepAlive time.Duration) search {
	return search{watch: path.NewWatch(inSlowTicks(cmp.Or(keepAlive, kernelGivesUp)))}
}

// noPath lists how a socket ends when the peer's kernel has said nothing.
var noPath = []syscall.Errno{syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.EHOSTDOWN, syscall.ENETDOWN}

// outliveSocket reports whether the connection goes on after its socket has ended with err.
func (r *routes) outliveSocket(err error) bool {
	e := r.e
	if r.watch.Lost() {
		return true
	}
	if e.stream.End.Ended() {
		if errors.Is(err, syscall.ECONNRESET) || r.socketKnownToReach() {
			r.stopLingering()
		}
		return false
	}
	peerSpoke := !slices.ContainsFunc(noPath, func(errno syscall.Errno) bool { return errors.Is(err, errno) })
	if peerSpoke && r.watch.Trusted() || !e.cfg.Rails.CanTether() && !r.tethered() {
		return false
	}
	r.lostBy = err
	r.watch.LoseSocket()
	r.socket.Stop()
	e.startWorker(func() {
		e.tcp.Close()
		e.mu.Lock()
		e.endWorker()
	})
	r.follow()
	e.due.Mark(due.Tick)
	return true
}

func (r *routes) needsTicks() bool {
	return r.journal.AwaitsReceipt() || r.watch.Lost() || r.cancel != nil || r.hold > 0 ||
		r.watch.SocketWorks() && (r.tethers[dialled] != nil || !r.tethered() && !r.watch.Trusted())
}

func (r *routes) tick() {
	r.journal.Tick()
	if r.e.closeBy.pending() && r.e.stream.End.FinIsWritten() {
		r.e.due.Mark(due.Tick | due.WakeAckWaiters) // No event tells when the peer's kernel has taken a record.
	}
}

func (r *routes) slowTick() {
	e, waiting := r.e, r.journal.AwaitsReceipt()
	if waiting && !r.watch.Lost() {
		if e.cfg.Vanished != nil && e.cfg.Vanished() {
			e.socketEnded(syscall.ETIMEDOUT)
		}
		waiting = !r.socketKnownToReach()
	}
	signs := path.Signs{Waiting: waiting, Progress: r.journal.Receipted()}
	for t := range r.all {
		signs.Progress += t.Heard()
	}
	signs.Heard = signs.Progress + r.records + e.heardOnAnyRail()
	heartbeat := r.watch.SlowTick(signs)
	if heartbeat {
		r.sendHeartbeat()
	}
	if r.hold > 0 {
		r.hold--
		e.followPath()
	}

	settled := e.path.State() == path.OnSocket || e.path.State() == path.Active && !e.path.Stalled()
	switch own := r.tethers[dialled]; {
	case !r.tethered():
		r.watch.Untethered()
	case own != nil && settled && r.watch.SocketWorks():
		own.Stop()
	}
	r.follow()
}

// failedOver decides whether payload should wait for the next link.
func (r *routes) failedOver() {
	r.hold = 0
	if !r.watch.Trusted() && !r.watch.SocketWorks() {
		r.hold = holdTicks
		r.e.followPath()
	}
}

// hasSpare reports whether a tether shows another rail than the link's to work. Where there
// can be none, only leaving the link will tell.
func (r *routes) hasSpare() bool {
	for t := range r.all {
		if port := t.Port(); port.Device != r.e.port.Device || port.Num != r.e.port.Num {
			return true
		}
	}
	return !r.e.cfg.Rails.CanTether()
}

// handingOver reports whether a rail seems to have failed. A peer that is only paused
// gives none of these signs.
func (r *routes) handingOver() bool {
	return r.cancel != nil || r.e.path.Stalled() || r.e.path.BetweenLinks()
}

// follow starts a search if one is due, and ends one that is no longer needed.
func (r *routes) follow() {
	e := r.e
	needsRoute := r.watch.Overdue() || r.watch.Lost() && !r.tethered()
	needsSpare := e.path.Stalled() && !r.hasSpare()
	switch {
	case !needsRoute && !needsSpare:
		r.stopSearch()
	case r.cancel != nil || !r.watch.MaySearch() || e.stream.End.Ended():
	case needsRoute:
		r.startSearch(link.Port{})
	default:
		r.startSearch(e.port)
	}
}

func (r *routes) stopSearch() {
	if r.cancel != nil {
		r.cancel()
	}
}

func (r *routes) startSearch(avoid link.Port) {
	e, askHost := r.e, r.watch.Lost()
	ctx, cancel := context.WithCancel(context.Background())
	r.cancel = cancel
	e.startWorker(func() {
		defer cancel()
		t, found := e.cfg.Rails.Tether(ctx, avoid, askHost)

		e.mu.Lock()
		r.cancel = nil
		switch {
		case t != nil && e.stream.End.Ended():
			e.unlock()
			t.Destroy()
			e.mu.Lock()
		case t != nil:
			r.attach(t, dialled)
		case ctx.Err() == nil && askHost == r.watch.Lost():
			r.searchFailed(found)
		}
		e.endWorker()
	})
}

func (r *routes) searchFailed(found path.Finding) {
	gone := r.watch.SearchFailed(found, r.e.running != nil)
	switch {
	case !gone:
	case found == path.Refused:
		r.e.peerUnreachable(syscall.ECONNRESET)
	default:
		r.e.peerUnreachable(r.lostBy)
	}
}
