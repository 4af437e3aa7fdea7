package engine

import (
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/tcp"
	"github.com/verbline/verbline/internal/wire"
)

// lingerFor leaves a peer the time to miss a receipt and make a tether.
const lingerFor = 2 * time.Second

// routes carry the records of a connection between hosts with several ports. Every record
// takes the socket, and any tether that there is. Other connections have no routes.
type routes struct {
	e       *Engine
	journal *tcp.Journal
	socket  tcp.Route

	// Each end makes a tether when it sees the need, so two may cross. Keeping both
	// spares the ends an agreement on which to drop.
	tethers [2]*tether

	// A reader holds the place in intake while it takes in a record, which may unlock the engine.
	intake chan struct{}

	// The routes count as a worker, since a connection without its socket may have no other.
	// That lasts until the stream's end, or while lingering is set.
	lingering *time.Timer

	search
}

// These are the places of tethers.
const (
	dialled = iota
	accepted
)

type tether struct {
	link.Tether
	route   tcp.Route
	writing bool
}

func newRoutes(e *Engine) *routes {
	e.workers++
	return &routes{e: e, journal: tcp.NewJournal(e.tcp), intake: make(chan struct{}, 1), search: newSearch(e.cfg.KeepAlive)}
}

// all yields the tethers that there are.
func (r *routes) all(yield func(*tether) bool) {
	for _, t := range r.tethers {
		if t != nil && !yield(t) {
			return
		}
	}
}

func (r *routes) tethered() bool { return r.tethers != [2]*tether{} }

// take is called without the lock. It is [Engine.takeRecord] for a record that may have
// come by another route already.
func (r *routes) take(route *tcp.Route, record *wire.Record, body []byte) (ok bool) {
	r.intake <- struct{}{}
	defer func() { <-r.intake }()

	r.e.mu.Lock()
	if route == &r.socket {
		r.watch.SocketHeard()
		r.e.due.Mark(due.Tick) // A tether may have become needless.
	}
	r.records++
	fresh, violation := r.journal.Arrived(route, record)
	if violation != nil {
		r.e.stream.ProtocolError(violation)
	}
	r.e.unlock()
	if fresh {
		return r.e.takeRecord(record, body)
	}
	return violation == nil
}

// startWriters starts a writer for each route that has anything to write.
func (r *routes) startWriters() {
	if r.journal.Due(&r.socket) {
		r.e.startSocketWriter()
	}
	for t := range r.all {
		if r.journal.Due(&t.route) {
			r.startWriter(t)
		}
	}
}

func (r *routes) startWriter(t *tether) {
	if !t.writing {
		t.writing = true
		r.e.startWorker(func() { r.write(t) })
	}
}

// write is a goroutine, which does for a tether what writeSocket does for the socket.
func (r *routes) write(t *tether) {
	e, batch := r.e, tcp.NewBatch()
	defer batch.Release()

	e.mu.Lock()
	for r.journal.Fill(&t.route, batch) {
		e.unlock()
		_, err := t.Write(batch.Bytes())
		e.mu.Lock()
		if err != nil {
			t.route.Stop()
		}
		e.dispatch()
	}
	if e.stream.End.Ended() {
		e.unlock()
		err := t.Flush()
		t.Stop()
		e.mu.Lock()
		if err == nil {
			r.stopLingering()
		}
	}
	t.writing = false
	e.endWorker()
}

// read is a goroutine, which takes in a tether's records and then destroys it.
func (r *routes) read(t *tether, place int) {
	e := r.e
	_ = e.readRecords(tcp.NewReader(t), &t.route) // Whatever ended it, another is sought if need be.
	t.Destroy()

	e.mu.Lock()
	t.route.Stop()
	if r.tethers[place] == t {
		r.tethers[place] = nil
		e.due.Mark(due.Tick)
	}
	e.endWorker()
}

// attach takes over t, in place of any older tether of its kind.
func (r *routes) attach(l link.Tether, place int) {
	if old := r.tethers[place]; old != nil {
		old.Stop()
	}
	t := &tether{Tether: l}
	r.tethers[place] = t
	r.e.startWorker(func() { r.read(t, place) })
	if r.e.stream.End.Ended() {
		r.finish(t)
		return
	}
	r.watch.Tethered()
	r.sendHeartbeat() // Its receipt comes by every route that works.
}

func (r *routes) sendHeartbeat() { r.e.tcp.Send(wire.Record{Type: wire.Update}, nil) }

// AcceptTether takes over a tether that the peer has made. Config.Rails must have been set.
func (e *Engine) AcceptTether(t link.Tether) {
	e.mu.Lock()
	wanted := !e.stream.End.Ended() || e.routes.lingering != nil
	if wanted {
		e.routes.attach(t, accepted)
	}
	e.unlock()
	if !wanted {
		t.Destroy()
	}
}

// streamEnded is called while the socket has a writer. If the peer's Close is waiting for a
// FinAck, the routes linger, since the peer may need a new tether to get that.
func (r *routes) streamEnded() {
	e, end := r.e, &r.e.stream.End
	r.stopSearch()
	for t := range r.all {
		r.finish(t)
	}
	if !end.PeerClosed() || end.Closed() || end.Violated() {
		e.workers--
		return
	}
	r.lingering = time.AfterFunc(lingerFor, func() {
		e.mu.Lock()
		r.lingering = nil
		e.endWorker()
	})
}

// stopLingering is called by a worker that knows the peer to need nothing more.
func (r *routes) stopLingering() {
	if r.lingering != nil && r.lingering.Stop() {
		r.lingering = nil
		r.e.workers--
	}
}

// finish has t carry the last records, and then stop.
func (r *routes) finish(t *tether) {
	time.AfterFunc(lastRecordsWithin, t.Stop)
	r.startWriter(t)
}

// finishSocket is called before the link stops writing. The last records may still be waiting
// for a tether's writer, if the socket has had no use for them.
func (r *routes) finishSocket(b *tcp.Batch) {
	r.journal.Keep(b)
	r.socket.Stop()
}

// delivered reports whether the peer will get every record so far, even if this process
// exits. A socket that has no path takes bytes as readily as one that has.
func (r *routes) delivered() bool {
	switch {
	case !r.journal.AwaitsReceipt():
		return true
	case !r.watch.Trusted() || r.e.writingSocket || !r.journal.Gave(&r.socket):
		return false
	default:
		// If the kernel cannot be asked, Close would otherwise wait for every paused peer.
		return r.e.cfg.Reaches == nil || r.e.cfg.Reaches()
	}
}

func (r *routes) socketKnownToReach() bool { return r.e.cfg.Reaches != nil && r.e.cfg.Reaches() }
