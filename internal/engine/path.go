package engine

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/tcp"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/wire"
)

// explainWithin is how long a symptom waits for the event that explains it.
const explainWithin = 20 * time.Millisecond

// A LinkError ends a strict connection whose link has failed.
type LinkError struct{ Cause error }

func (e *LinkError) Error() string { return e.Cause.Error() }
func (e *LinkError) Unwrap() error { return e.Cause }

// linkCause returns why the newest link ended, or nil. The path knows no protocols, so
// the advice on a silent one is added here.
func (e *Engine) linkCause() error {
	err := e.path.Cause().Err
	if errors.Is(err, path.ErrSilent) {
		return fmt.Errorf("%w (%s)", err, hint.DeadPath(e.port.Protocol))
	}
	return err
}

// strictFailure returns the error that ends a strict connection whose link has failed. when
// ends the sentence that says that no other rail took over.
func (e *Engine) strictFailure(when string) error {
	if e.routes != nil {
		return &LinkError{fmt.Errorf("%w; no other rail took over %s", e.linkCause(), when)}
	}
	return &LinkError{e.linkCause()}
}

// act does what an event of the path has asked for.
func (e *Engine) act(todo path.Action) {
	e.followPath()
	if todo&path.StopLink != 0 {
		e.stopLink()
	}
	if todo&path.SendSwitch != 0 {
		e.sendSwitch()
	}
	if todo&path.Rewind != 0 {
		if err := e.stream.Out.Rewind(e.path.PeerOffset()); err != nil {
			e.stream.ProtocolError(err)
			return
		}
	}
	if todo&path.AnnounceFailover != 0 {
		e.announceFailover(e.linkCause())
	}
	if todo&path.EndConnection != 0 {
		e.stream.Fail(e.strictFailure("within the path's time-out"))
	}
	if todo&path.SendProbe != 0 {
		e.tcp.Send(wire.Record{Type: wire.Probe, Epoch: e.path.Epoch()}, nil)
	}
	if todo&path.Poll != 0 {
		e.poller.Interrupt() // The next turn of poll sees that the path wants one.
	}
	if todo&path.SendArrivals != 0 {
		e.sendArrivals()
	}
}

// followPath gives the payload to the link that the path's state names.
func (e *Engine) followPath() {
	e.due.Mark(due.Transmit)
	e.running, e.carrier, e.tcp.Role = nil, nil, tcp.ControlOnly
	switch e.path.State() {
	case path.Active:
		e.running, e.carrier = e.polled, e.polled
	case path.OnSocket:
		e.carrier, e.tcp.Role = e.tcp, tcp.Carrying
		if e.routes != nil && e.routes.hold > 0 {
			e.tcp.Role = tcp.Paused
		}
	case path.StandingBy:
		if !e.cfg.Strict {
			e.carrier, e.tcp.Role = e.tcp, tcp.Paused
		}
	case path.Closing, path.Closed:
		if e.stream.End.InTail() {
			e.carrier, e.tcp.Role = e.tcp, tcp.Paused
		}
	}
}

func (e *Engine) attach(l link.Polled) {
	e.settleDevices()
	e.polled, e.source, e.port = l, l, l.Port()
	l.Attach(e.shared)
	if durable, ok := l.(link.Durable); ok {
		e.useDurable(durable)
	}
	todo := e.path.Attach()
	if memory, ok := l.(link.RemoteMemory); ok && e.Messages != nil {
		e.Messages.linkAttached(memory, e.path.Epoch())
	}
	e.act(todo)
}

// linkFailed passes on what the link has reported.
func (e *Engine) linkFailed() {
	isSymptomOnly, err := e.polled.Failure()
	cause := path.Cause{Err: err, Authority: path.Local}
	if isSymptomOnly {
		cause.Authority = path.Symptom
	}
	e.act(e.path.LinkFailed(cause))
	e.due.Mark(due.WakeAll) // A teardown may be waiting for an explanation.
}

// switchArrived passes on the peer's Switch. An error means that the peer broke the rules.
func (e *Engine) switchArrived(r *wire.Record, body []byte) error {
	if e.durable {
		return errors.New("a switch from a link that cannot fail")
	}
	reason := wire.ParseReason(body)
	cause := path.Cause{Err: e.cfg.PeerCause(reason), Authority: path.Peer}
	if reason == nil {
		cause.Authority = path.Symptom
	}
	todo, err := e.path.SwitchArrived(r.Epoch, r.Offset, cause)
	e.act(todo)
	e.due.Mark(due.WakeAll) // A teardown may be waiting for an explanation.
	return err
}

func (e *Engine) sendSwitch() {
	var reason []byte
	if e.path.Cause().Authority == path.Local {
		reason = e.cfg.Explain(e.linkCause()).Encode()
	}
	e.tcp.Send(wire.Record{Type: wire.Switch, Epoch: e.path.Epoch(), Offset: e.stream.Received()}, reason)
}

func (e *Engine) sendArrivals() {
	answer := wire.Record{Type: wire.Arrivals, Epoch: e.path.ProbedEpoch()}
	if e.polled != nil && answer.Epoch == e.path.Epoch() {
		answer.Offset = e.polled.Counts().FramesArrived
	}
	e.tcp.Send(answer, nil)
}

func (e *Engine) announceFailover(cause error) {
	e.devices.enter(e.port.Device, 0, 1)
	e.stats.Failovers++
	if e.routes != nil {
		e.routes.failedOver()
	}
	e.startWorker(func() {
		e.cfg.Owner.FailedOver(cause)
		e.mu.Lock()
		e.endWorker()
	})
}

// stopLink starts to give up the link. Letting go never waits for the peer.
func (e *Engine) stopLink() {
	l := e.polled
	l.StopSending()
	if e.Messages != nil {
		e.Messages.linkStopped()
	}
	e.poller.Interrupt()
	e.due.Mark(due.WakeAll | due.Tick)
	e.startWorker(func() { e.tearDown(l) })
}

// tearDown is a goroutine, which takes a stopped link to its end. Nobody starts to
// poll or post on such a link, so once its poller has left, nothing else is using it.
func (e *Engine) tearDown(l link.Polled) {
	e.mu.Lock()
	e.awaitPollerAndExplanation()
	e.unlock()
	disconnected := l.Disconnect()

	// Both sides reuse memory once the link has ended, so the device must be done with
	// it by then. If only destroying the link ensures that, the failover waits for it.
	e.locked(l.Drain)
	if disconnected {
		e.locked(e.linkEnded)
		l.Destroy()
	} else {
		l.Destroy()
		e.locked(e.linkEnded)
	}

	e.mu.Lock()
	l.Release()
	e.endWorker()
}

func (e *Engine) awaitPollerAndExplanation() {
	w := e.callers.join(&e.callers.others)
	defer e.callers.leave(w)
	explainBy := &deadline{waiter: w}
	explainBy.set(e, time.Now().Add(explainWithin))
	defer explainBy.clear()
	for e.poller.Polling() || e.path.AwaitsExplanation() && !explainBy.passed {
		e.wait(w)
	}
}

// linkEnded tells the layers that the link will neither deliver nor touch anything more.
func (e *Engine) linkEnded() {
	e.polled, e.source = nil, nil
	e.stream.Out.LinkEnded()
	if e.Messages != nil {
		e.Messages.rma.LinkEnded(cmp.Or(e.linkCause(), e.stream.End.Cause(), e.stream.End.WriteError()))
	}
	if e.stream.End.Ended() {
		e.stream.Drained()
	}
	e.act(e.path.Drained())
	e.due.Mark(due.WakeAll)
}

// SendLine sends a line of the handshake that leads back to a polled link. After one
// that says yes, no payload goes over the socket until [Engine.Rejoin].
func (e *Engine) SendLine(line []byte, yes bool) error {
	e.mu.Lock()
	defer e.unlock()
	if e.stream.End.Ended() {
		return net.ErrClosed
	}
	queued := e.tcp.SendLine(line)
	if !queued {
		return net.ErrClosed
	}
	if yes {
		e.path.Accept()
		e.followPath()
	}
	return nil
}

// Rejoin ends that handshake. It takes over l, or stays on the socket if l is nil.
func (e *Engine) Rejoin(l link.Polled) {
	e.mu.Lock()
	if l != nil && e.path.CanAttach() {
		e.attach(l)
		e.unlock()
		return
	}
	if err := e.path.Decline(); err != nil {
		e.stream.ProtocolError(err)
	}
	e.followPath()
	e.unlock()
	if l != nil {
		l.Discard()
	}
}
