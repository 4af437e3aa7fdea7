package engine

import (
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/wire"
)

// socket is the sending side of the TCP link. What is due is kept as flags, and
// turned into records only when the socket can take them, so a peer that does
// not read costs no memory.
type socket struct {
	socketWriter func()
	flushing     bool // the writer is running
	socketDead   bool // a write has failed, or the socket is closed

	switchDue, finDue, finAckDue, probeDue bool

	probed      bool // and the answer waits for a poll
	answerDue   bool
	probedEpoch uint16

	lines [][]byte
}

// recordsPerWrite amortises the system call.
const recordsPerWrite = 4

type socketBuffer [(recordsPerWrite + 1) * (wire.RecordSize + wire.MaxBody)]byte

var socketBuffers = sync.Pool{New: func() any { return new(socketBuffer) }}

func (e *Engine) payloadDue() bool {
	return e.onSocket && e.win.Unsent() > 0 && !e.held && !e.peerClosed && !e.over
}

func (e *Engine) kickSocket() {
	if !e.flushing && !e.socketDead {
		e.flushing = true
		e.workers++
		go e.socketWriter()
	}
}

// writeSocket runs without the lock, for as long as there is something to send.
func (e *Engine) writeSocket() {
	buffer := socketBuffers.Get().(*socketBuffer)
	defer socketBuffers.Put(buffer)

	e.mu.Lock()
	for !e.socketDead {
		closing := e.finDue && e.closed
		records := e.appendRecords(buffer[:0])
		if len(records) == 0 {
			break
		}
		e.mu.Unlock()
		_, err := e.cfg.Socket.Write(records)
		e.mu.Lock()
		// The reader ends the connection, once it has seen all that the peer said.
		e.socketDead = err != nil
		if closing {
			e.finFlushed = true
			e.wake()
		}
	}
	e.flushing = false
	if e.over {
		e.wake()
		e.closeSocket()
	}
	e.workerDone()
}

func (e *Engine) closeSocket() {
	e.socketDead = true
	// Closing while the peer's records still come would draw a reset, which drops
	// the FinAck if that is not out yet. So the reader goes on until the peer closes.
	half, canLinger := e.cfg.Socket.(interface{ CloseWrite() error })
	linger := canLinger && e.peerClosed && !e.closed && !e.distrusted
	e.mu.Unlock()
	if !linger || half.CloseWrite() != nil || e.cfg.Socket.SetReadDeadline(time.Now().Add(lastWords)) != nil {
		_ = e.cfg.Socket.Close() // Nothing is left to report it to.
	}
	e.mu.Lock()
}

// appendRecords appends all that is due, except that payload is rationed.
func (e *Engine) appendRecords(b []byte) []byte {
	if take(&e.switchDue) {
		b = e.appendRecord(b, wire.Record{Type: wire.Switch, Epoch: e.epoch, Offset: e.win.Received()}, e.account())
	}
	if take(&e.probeDue) {
		b = e.appendRecord(b, wire.Record{Type: wire.Probe, Epoch: e.epoch}, nil)
	}
	if take(&e.answerDue) {
		b = e.appendRecord(b, wire.Record{Type: wire.Arrivals, Epoch: e.probedEpoch, Offset: e.arrivals()}, nil)
	}
	for _, line := range e.lines {
		b = e.appendRecord(b, wire.Record{Type: wire.Handshake}, line)
	}
	e.lines = nil
	for range recordsPerWrite {
		if e.payloadDue() {
			b = e.appendPayload(b)
		}
	}
	if take(&e.finDue) {
		flags := wire.Closed.If(e.closed) | wire.Unread.If(e.leftUnread)
		b = e.appendRecord(b, wire.Record{Type: wire.Fin, Flags: flags, Offset: e.win.Written()}, nil)
	}
	if take(&e.finAckDue) {
		b = e.appendRecord(b, wire.Record{Type: wire.FinAck}, nil)
	}
	if e.onSocket && !e.over && e.win.ReportDue() {
		b = e.appendRecord(b, wire.Record{Type: wire.Update}, nil)
	}
	return b
}

func take(flag *bool) bool {
	was := *flag
	*flag = false
	return was
}

func (e *Engine) appendRecord(b []byte, r wire.Record, body []byte) []byte {
	r.Length = uint32(len(body))
	return append(e.appendHeader(b, r), body...)
}

func (e *Engine) appendHeader(b []byte, r wire.Record) []byte {
	report := e.win.Report()
	r.Flags, r.Ack, r.Limit = r.Flags|reportFlags(report), report.Ack, report.Limit
	return r.Append(b)
}

func (e *Engine) appendPayload(b []byte) []byte {
	offset, n := e.win.Sent(), min(e.win.Unsent(), wire.MaxBody)
	e.win.Send(n)
	e.stats.TCP.add(n)
	e.stir()
	b = e.appendHeader(b, wire.Record{Type: wire.Data, Length: uint32(n), Offset: offset})
	b = slices.Grow(b, n)[:len(b)+n]
	e.out.copyTo(b[len(b)-n:], offset)
	return b
}
