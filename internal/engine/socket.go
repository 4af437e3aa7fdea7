package engine

import (
	"errors"
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link/tcp"
	"github.com/verbline/verbline/internal/wire"
)

// readSocket is a goroutine, which takes in records until the socket ends.
func (e *Engine) readSocket() {
	var route *tcp.Route
	if e.routes != nil {
		route = &e.routes.socket
	}
	err := e.readRecords(e.tcp.NewReader(), route)
	e.mu.Lock()
	if err != nil {
		e.socketEnded(err)
	}
	e.endWorker()
}

// readRecords is called without the lock, and returns why the reader has ended. If that is
// nil, the peer has broken the rules. route is nil on a connection that has no routes.
func (e *Engine) readRecords(reader *tcp.Reader, route *tcp.Route) error {
	for ok := true; ok; {
		record, body, err := reader.Next()
		switch {
		case err != nil && errors.As(err, new(tcp.MalformedError)):
			e.locked(func() { e.stream.ProtocolError(err) })
			return nil
		case err != nil:
			return err
		case route != nil:
			ok = e.routes.take(route, &record, body)
		default:
			ok = e.takeRecord(&record, body)
		}
	}
	return nil
}

// takeRecord is called without the lock. It reports false if the peer has broken the rules.
func (e *Engine) takeRecord(r *wire.Record, body []byte) (ok bool) {
	var violation error
	if r.Type == wire.Handshake {
		violation = e.cfg.Owner.Line(body)
	}
	e.mu.Lock()
	defer e.unlock()
	if violation == nil && !e.stream.End.Ended() {
		violation = e.recordArrived(r, body)
	}
	if violation != nil {
		e.stream.ProtocolError(violation)
	}
	return violation == nil
}

func (e *Engine) socketEnded(err error) {
	lives := e.routes != nil && e.routes.outliveSocket(err)
	if !lives {
		e.peerUnreachable(err)
	}
}

// peerUnreachable ends a connection whose records have no way left.
func (e *Engine) peerUnreachable(err error) {
	if e.path.StrictAndPeerLeft() {
		err = e.strictFailure("before the connection broke off")
	}
	e.stream.Fail(err)
}

// recordArrived gives a record to the layers that it concerns. An error means that
// the peer broke the rules.
func (e *Engine) recordArrived(r *wire.Record, body []byte) error {
	switch r.Type {
	case wire.Tail:
		return e.tailArrived(r, body)
	case wire.Mark:
		return errors.New("a mark, which was not agreed on")
	}
	if err := e.tcp.Process(r, body); err != nil || e.stream.End.Ended() || e.stream.End.InTail() {
		return err
	}
	switch r.Type {
	case wire.Switch:
		return e.switchArrived(r, body)
	case wire.Probe:
		e.act(e.path.ProbeArrived(r.Epoch))
	case wire.Arrivals:
		e.arrivalsArrived(r)
	}
	return nil
}

func (e *Engine) arrivalsArrived(r *wire.Record) {
	e.path.SetSpare(e.routes != nil && e.routes.hasSpare())
	e.act(e.path.ArrivalsArrived(r.Epoch, r.Offset))
	if e.routes != nil {
		e.routes.follow()
	}
}

// writeRecords sees that the records which are due will be written.
func (e *Engine) writeRecords() {
	switch {
	case e.routes != nil:
		e.routes.startWriters()
	case e.tcp.HasRecords():
		e.startSocketWriter()
	}
}

func (e *Engine) fillForSocket(b *tcp.Batch) bool {
	if e.routes != nil {
		return e.routes.journal.Fill(&e.routes.socket, b)
	}
	return e.tcp.Fill(b)
}

func (e *Engine) startSocketWriter() {
	if !e.writingSocket {
		e.writingSocket = true
		e.startWorker(e.socketWriter)
	}
}

// writeSocket is a goroutine, which lasts while there are records to write. If the
// stream has ended by then, it closes the socket.
func (e *Engine) writeSocket() {
	batch := tcp.NewBatch()
	defer batch.Release()

	e.mu.Lock()
	for e.fillForSocket(batch) {
		e.unlock()
		err := e.tcp.Write(batch)
		e.mu.Lock()
		if e.routes == nil {
			e.tcp.Written(batch, err)
		} else if err != nil {
			e.routes.socket.Stop()
		}
		e.entrustTail()
		e.dispatch() // Left until later, the stream's end would start a second writer.
	}
	e.writingSocket = false
	if e.stream.End.Ended() {
		if e.routes != nil {
			e.routes.finishSocket(batch)
		}
		linger := e.tcp.StopWriting()
		e.due.Mark(due.WakeAll) // Close may be waiting for the last records.
		e.unlock()
		if linger {
			e.tcp.Linger(time.Now().Add(lastRecordsWithin))
		} else {
			e.tcp.Close()
		}
		e.mu.Lock()
	}
	e.endWorker()
}
