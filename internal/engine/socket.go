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
	reader := e.tcp.NewReader()
	for {
		record, body, err := reader.Next()
		var violation error
		if err == nil && record.Type == wire.Handshake {
			violation = e.cfg.Owner.Line(body)
		} else if err != nil && errors.As(err, new(tcp.MalformedError)) {
			violation = err
		}

		e.mu.Lock()
		if err == nil && violation == nil && !e.stream.End.Ended() {
			violation = e.recordArrived(&record, body)
		}
		switch {
		case violation != nil:
			e.stream.ProtocolError(violation)
		case err != nil && e.path.StrictAndPeerLeft():
			e.stream.Fail(&LinkError{e.path.Cause().Err})
		case err != nil:
			e.stream.Fail(err)
		default:
			e.unlock()
			continue
		}
		e.endWorker()
		return
	}
}

// recordArrived gives a record to the layers that it concerns. An error means that
// the peer broke the rules.
func (e *Engine) recordArrived(r *wire.Record, body []byte) error {
	if r.Type == wire.Tail {
		return e.tailArrived(r, body)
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
		e.act(e.path.ArrivalsArrived(r.Epoch, r.Offset))
	}
	return nil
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
	for e.tcp.Fill(batch) {
		e.unlock()
		err := e.tcp.Write(batch)
		e.mu.Lock()
		e.tcp.Written(batch, err)
		e.entrustTail()
		e.dispatch() // Left until later, the stream's end would start a second writer.
	}
	e.writingSocket = false
	if e.stream.End.Ended() {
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
