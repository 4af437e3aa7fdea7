package soak

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// A half is one direction of a conversation at one end: its reader or its writer.
type half struct {
	conn   net.Conn
	limits Limits
	rand   *rand.Rand
	stream *testbed.Stream
	buffer []byte
}

// piece returns a buffer for the next call, after a pause now and then.
func (h *half) piece(left int) []byte {
	if h.rand.IntN(8) == 0 {
		time.Sleep(Size(h.rand, h.limits.Pause))
	}
	n := min(Size(h.rand, h.limits.Bytes), left)
	h.buffer = slices.Grow(h.buffer[:0], n)[:n]
	return h.buffer
}

// attempt makes a call under a deadline. One call in four gets a short deadline, and
// missing that is not an error.
func (h *half) attempt(setDeadline func(time.Time) error, call func() error) error {
	wait, hurried := h.limits.Stall, h.rand.IntN(4) == 0
	if hurried {
		wait = Size(h.rand, h.limits.Pause)
	}
	if err := setDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	err := call()
	if !hurried || !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return nil
}

func (h *half) write(left int) error {
	for left > 0 {
		p := h.piece(left)
		_, _ = h.stream.Read(p)
		left -= len(p)
		for len(p) > 0 {
			err := h.attempt(h.conn.SetWriteDeadline, func() error {
				n, err := h.writeByRandomCall(p)
				p = p[n:]
				if err == nil && len(p) > 0 {
					return io.ErrShortWrite
				}
				return err
			})
			if err != nil {
				return err
			}
		}
		clear(h.buffer) // Write has returned, so changing the bytes must do no harm.
	}
	return nil
}

func (h *half) writeByRandomCall(p []byte) (int64, error) {
	switch h.rand.IntN(6) {
	case 0:
		cut := h.rand.IntN(len(p))
		return conn.WriteBuffers(h.conn, net.Buffers{p[:cut], p[cut:]})
	case 1:
		return h.conn.(io.ReaderFrom).ReadFrom(bytes.NewReader(p))
	}
	n, err := h.conn.Write(p)
	return int64(n), err
}

func (h *half) read(left int) error {
	for left > 0 {
		p := h.piece(left)
		var wrong error
		err := h.attempt(h.conn.SetReadDeadline, func() error {
			n, err := h.conn.Read(p)
			left -= n
			_, wrong = h.stream.Write(p[:n])
			return err
		})
		if wrong != nil {
			return wrong
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readEnd fails unless the stream ends here, cleanly.
func (h *half) readEnd() error {
	if err := h.conn.SetReadDeadline(time.Now().Add(h.limits.Stall)); err != nil {
		return err
	}
	n, err := io.Copy(io.Discard, h.conn)
	if n > 0 {
		return fmt.Errorf("%d bytes too many", n)
	}
	return err
}
