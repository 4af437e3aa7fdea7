package stripe

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// These are why a further rail is given up that has reported no error.
var (
	ErrStalled     = errors.New("the rail has stalled")
	ErrPeerStopped = errors.New("the peer has given the rail up")
)

// A further rail is given up after this many slow ticks without progress. That costs little
// even if it is the peer that has paused, so it need not be told from a dead path.
const (
	transferTicks = 4
	answerTicks   = 40 // An alias may wait for a long registration.
)

// railNotes is how many notes a further rail may have queued besides answers about aliases.
const railNotes = 2

type railState uint8

const (
	opening railState = iota // The peer has yet to say that it is ready.
	ready
	stopping // Its goroutine is taking it to its end.
	quiet    // This end touches no more memory.
)

// A rail is a further rail.
type rail struct {
	member
	link   *Link
	number uint32
	port   link.Port

	state       railState
	polling     bool // Its goroutine may be waiting for a completion.
	wasReady    bool // The owner has been told of it.
	peerStopped bool // The peer's end touches no more memory.
	cause       error
	quiet       chan struct{} // It is closed when the state of that name is reached.

	// The rail has a stream of its own, for the reports in its frames. That never has a byte.
	stream *stream.Stream
	due    due.Set

	aliases   aliases
	asks      fifo.Queue[wire.Note] // These are the peer's.
	cannotPin bool                  // It was refused a lease, and no slow tick or long registration has ended since.
	binding   *buffer.Key           // The newest alias may still hold up its original.
	receipts  receipts

	progress, progressAtTick uint32
	idleTicks                int
}

func newRail(l *Link, proved link.Rail, number uint32) *rail {
	r := &rail{member: member{Rail: proved}, link: l, number: number, port: proved.Port(), quiet: make(chan struct{})}
	r.stream = stream.New(1, 1, &r.due)
	r.stream.Consumer = noPayload{r.stream}
	r.receipts.needed = proved.NeedsFence()
	return r
}

// begin attaches the rail, and starts its goroutine.
func (r *rail) begin() {
	outer := &r.link.conn
	conn := *outer
	conn.Stream, conn.Due, conn.Notes, conn.TransferDone = r.stream, &r.due, r, r.transferDone
	conn.Further, conn.Strict = true, false // The connection outlives this rail.
	conn.Degraded = nil                     // What it is refused goes on another rail, with no copy.
	conn.Locked = func(f func()) { outer.Locked(r.followed(f)) }
	conn.Background = func(work, done func()) {
		outer.Background(work, r.followed(func() {
			done()
			r.cannotPin = false
		}))
	}
	r.Attach(conn)
	r.send(wire.Note{Kind: wire.NoteReady})
	r.follow()
	if r.peerStopped {
		r.stop(ErrPeerStopped)
	}
	r.polling = r.state == opening
	polling := r.polling
	outer.Background(func() { r.run(polling) }, r.followed(r.Release))
}

// followed returns a function that runs f, and then [rail.follow].
func (r *rail) followed(f func()) func() {
	return func() {
		f()
		r.follow()
	}
}

// follow passes on to the engine what the rail has marked.
func (r *rail) follow() {
	outer, work := &r.link.conn, r.due.Take(^due.Work(0))
	outer.Due.Mark(work&due.Tick | due.Transmit)
	if work&due.StreamEnded != 0 {
		outer.Stream.ProtocolError(fmt.Errorf("a bad frame on a further rail (%w)", r.stream.End.Cause()))
	}
	if work&due.LinkFailed != 0 {
		_, cause := r.Failure()
		r.stop(cause)
	}
}

// run is the rail's goroutine. It polls until the rail is stopped, and then ends it as an
// engine does its link.
func (r *rail) run(polling bool) {
	locked := r.link.conn.Locked
	process := func() {
		r.Process(false)
		if r.binding != nil && !r.binding.Binding() {
			r.binding = nil
			r.progress++
		}
		r.follow()
		polling = r.state <= ready
	}
	for polling {
		r.Wait()
		locked(process)
	}
	if certain := r.Disconnect(); certain { // Otherwise only destroying it stops the device.
		locked(r.Drain)
		locked(r.fellQuiet)
		r.Destroy()
	} else {
		locked(r.Drain)
		r.Destroy()
		locked(r.fellQuiet)
	}
}

func (r *rail) stop(cause error) {
	if r.state > ready {
		return
	}
	r.state, r.cause = stopping, cause
	r.StopSending()
	if r.polling {
		r.Interrupt()
	}
}

func (r *rail) fellQuiet() {
	r.state = quiet
	close(r.quiet)
	if l := r.link; !l.stopped {
		l.tell(wire.Note{Kind: wire.NoteDown, Value: r.number})
		l.removeIfOver(r)
	}
}

func (r *rail) transmit() {
	if r.state <= ready {
		r.answerAsks()
		r.Transmit()
		r.follow()
	}
}

// started follows the start of a transfer of n bytes.
func (r *rail) started(n int) {
	r.link.conn.CountDevice(r.port.Device, int64(n), 0)
	r.receipts.started++
	if r.receipts.needed {
		r.NoteDue()
	}
}

func (r *rail) transferDone([]byte) {
	r.receipts.completed++
	r.endLanded()
}

func (r *rail) endLanded() {
	for r.receipts.takeLanded() {
		r.progress++
		r.link.endOldest(&r.member, nil)
	}
}

// patience returns how many slow ticks the rail may make no progress for, or 0 if none is due.
func (r *rail) patience() int {
	switch {
	case r.state > ready:
	case r.pending.Len() > 0 || r.binding != nil:
		return transferTicks
	case r.state == opening || r.aliases.unanswered > 0:
		return answerTicks
	}
	return 0
}

func (r *rail) needsTicks() bool {
	return r.state <= ready && (r.patience() > 0 || r.cannotPin || r.aliases.someRefused || r.NeedsTicks())
}

func (r *rail) slowTick() {
	if r.state > ready {
		return
	}
	r.SlowTick()
	r.follow()
	r.cannotPin = false
	r.aliases.forgetRefusals()
	r.idleTicks++
	if r.patience() == 0 || r.progress != r.progressAtTick {
		r.idleTicks, r.progressAtTick = 0, r.progress
	} else if r.idleTicks >= r.patience() {
		r.stop(ErrStalled)
	}
}

// NextNote implements [link.Notes].
func (r *rail) NextNote() *wire.Note {
	if r.notes.Len() == 0 {
		if note, ok := r.receipts.takeNote(); ok {
			r.notes.Push(note)
		}
	}
	return r.nextNote()
}

// NoteSent implements [link.Notes].
func (r *rail) NoteSent() { r.notes.Pop() }

// NoteArrived implements [link.Notes].
func (r *rail) NoteArrived(note wire.Note) error {
	switch note.Kind {
	case wire.NoteReady:
		if r.state == opening {
			r.state, r.wasReady = ready, true
			r.progress++
			r.link.listRails()
		}
	case wire.NoteAlias, wire.NoteRefuse:
		r.progress++
		return r.aliases.answerArrived(note)
	case wire.NoteConfirm:
		r.receipts.owed, r.receipts.owes = note.Serial, true
		r.NoteDue()
	case wire.NoteConfirmed:
		err := r.receipts.confirmedArrived(note.Serial)
		r.endLanded()
		return err
	default:
		return fmt.Errorf("a note of type %d on a further rail", note.Kind)
	}
	return nil
}

// noPayload is the consumer of a further rail's stream.
type noPayload struct{ stream *stream.Stream }

var errPayload = errors.New("payload")

func (c noPayload) Consume([]byte, bool) []byte {
	c.stream.ProtocolError(errPayload)
	return nil
}

func (noPayload) ConsumePlaced(int) error { return errPayload }

func (noPayload) Close() bool { return false }
