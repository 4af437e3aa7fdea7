package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/verbline/verbline/conn"
)

// A link joins a rank to a peer. One goroutine may send on it while another receives.
type link struct {
	conn     net.Conn
	messages *conn.MessageConn // If set, it carries the measured data, and conn only control messages.
	window   conn.Handle       // It names the peer's window in a one-sided benchmark.
	rank     *rank
	peer     int

	out, in         block
	sent, received  pattern
	tokenOut, token [1]byte
}

// send sends count messages from out.
func (l *link) send(size, count int) error {
	for range count {
		if l.rank.plan.Check {
			if err := l.reclaim(); err != nil {
				return err
			}
			fill(l.out.bytes[:size], l.sent.next())
		}
		if err := l.writeOut(size); err != nil {
			return err
		}
	}
	return nil
}

// receive takes count messages into in.
func (l *link) receive(size, count int) error {
	for range count {
		if err := l.readIn(size); err != nil {
			return err
		}
		if l.rank.plan.Check {
			l.check(l.in.bytes[:size], l.received.next())
		}
	}
	return nil
}

// reclaim waits until out may be changed.
func (l *link) reclaim() error {
	if !l.out.registered {
		return nil
	}
	return l.outcome(l.out.buffer.Wait(l.rank.ctx))
}

func (l *link) check(p []byte, word uint64) {
	if at := firstWrong(p, word); at >= 0 {
		l.foundWrong(len(p), at)
	}
}

func (l *link) foundWrong(size, at int) {
	l.rank.foundCorrupt(fmt.Sprintf("a transfer of %d bytes from rank %d to rank %d is wrong at byte %d", size, l.peer, l.rank.id, at))
}

// The tokens are single bytes.
const (
	arrived   = iota
	stillBusy // This one only keeps the peer from timing out.
)

// signal sends the token that the peer's await waits for.
func (l *link) signal() error { return l.sendToken(arrived) }

func (l *link) sendToken(token byte) error {
	l.tokenOut[0] = token
	return l.write(l.tokenOut[:])
}

func (l *link) await() error {
	for {
		if err := l.read(l.token[:]); err != nil || l.token[0] != stillBusy {
			return err
		}
	}
}

// writeOut sends the start of out as one message.
func (l *link) writeOut(size int) error {
	if l.out.registered {
		return l.writeBuffer(size)
	}
	return l.write(l.out.bytes[:size])
}

// readIn fills the start of in with the next message.
func (l *link) readIn(size int) error {
	if l.in.registered {
		return l.readBuffer(size)
	}
	return l.read(l.in.bytes[:size])
}

// write sends p as one message, which on a stream is one Write.
func (l *link) write(p []byte) (err error) {
	if l.messages == nil {
		_, err = l.conn.Write(p)
	} else {
		err = l.messages.Send(l.rank.ctx, p)
	}
	return l.outcome(err)
}

// read fills p with the next message.
func (l *link) read(p []byte) (err error) {
	var n int
	if l.messages == nil {
		// One Read is usually all it takes, and costs less than a ReadFull.
		n, err = l.conn.Read(p)
		if err == nil && n < len(p) {
			_, err = io.ReadFull(l.conn, p[n:])
		}
	} else {
		n, err = l.messages.ReceiveInto(l.rank.ctx, p)
		if err == nil && n != len(p) {
			err = errOutOfStep
		}
	}
	return l.outcome(err)
}

func (l *link) writeBuffer(size int) error {
	return l.outcome(l.out.first(size).passSlice(func(part conn.Buffer) error { return l.messages.SendBuffer(l.rank.ctx, nil, part) }))
}

func (l *link) readBuffer(size int) error {
	body, err := l.messages.ReceiveBuffer(l.rank.ctx, func([]byte, int) conn.Buffer { return l.in.first(size).slice() })
	if err != nil {
		return l.explain(err)
	}
	n := len(body.Bytes())
	err = body.Release()
	if err == nil && n != size {
		err = errOutOfStep
	}
	return l.outcome(err)
}

// info and stats describe the connection that is measured.
func (l *link) info() conn.Info {
	if l.messages != nil {
		return l.messages.Info()
	}
	info, _ := conn.InfoOf(l.conn)
	return info
}

func (l *link) stats() conn.ConnStats {
	if l.messages != nil {
		return l.messages.Stats()
	}
	stats, _ := conn.StatsOf(l.conn)
	return stats
}

func (l *link) sendControl(m message) error { return l.outcome(writeMessage(l.conn, m)) }

func (l *link) receiveControl() (message, error) {
	m, err := readMessage(l.conn)
	return m, l.outcome(err)
}

// giveUp tells the peer why this end cannot go on.
func (l *link) giveUp(err error) error {
	_ = l.sendControl(message{Error: err.Error()})
	return err
}

// outcome counts a nil err as progress, and adds the peer's name to any other.
func (l *link) outcome(err error) error {
	if err == nil {
		l.rank.progress()
		return nil
	}
	return l.explain(err)
}

func (l *link) explain(err error) error {
	switch cause := context.Cause(l.rank.ctx); {
	case errors.Is(cause, errStalled):
		err = cause
	case cause != nil:
		return cause // The rank had already failed, and that ended this call too.
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		err = errLeft
	}
	if l.peer == 0 {
		return fmt.Errorf("the listener at %s: %w", l.conn.RemoteAddr(), err)
	}
	return fmt.Errorf("rank %d at %s: %w", l.peer, l.conn.RemoteAddr(), err)
}

var errLeft = errors.New("it closed the connection; its own output may say why")
