package main

import (
	"errors"
	"fmt"
	"io"
	"net"
)

// writeSizes lie on both sides of a receive slot and of the eager limit. The last
// is more than a stream's first flow-control window.
var writeSizes = []int{1, 64, 4 * kib, 16*kib + 1, 48 * kib, 48*kib + 1, 600*kib + 3}

// A streamEnd exchanges checked data on a stream.
type streamEnd struct {
	conn net.Conn
	side side
}

// exchange writes each size while it reads the same from the peer.
func (e streamEnd) exchange(round int) error {
	return during("stream", together(func() error { return e.write(round) }, func() error { return e.read(round) }))
}

func (e streamEnd) write(round int) error {
	for i, size := range writeSizes {
		if _, err := e.conn.Write(e.side.payload(round, i, size)); err != nil {
			return err
		}
	}
	return nil
}

func (e streamEnd) read(round int) error {
	for i, size := range writeSizes {
		got := make([]byte, size)
		if _, err := io.ReadFull(e.conn, got); err != nil {
			return err
		}
		if err := expectBytes(got, e.side.other().payload(round, i, size)); err != nil {
			return err
		}
	}
	return nil
}

// close has the dialler write and close its half. The listener reads to the end,
// and only then writes its answer and closes.
func (e streamEnd) close() error {
	steps := []func() error{e.writeLast, e.closeWrite, e.readToEnd, e.conn.Close}
	if e.side == listener {
		steps = []func() error{e.readToEnd, e.writeLast, e.conn.Close}
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return fmt.Errorf("closing the stream: %w", err)
		}
	}
	return nil
}

func (e streamEnd) writeLast() error { return e.write(closingRound) }

func (e streamEnd) closeWrite() error {
	half, ok := e.conn.(interface{ CloseWrite() error })
	if !ok {
		return errors.New("the connection has no CloseWrite")
	}
	return half.CloseWrite()
}

func (e streamEnd) readToEnd() error {
	if err := e.read(closingRound); err != nil {
		return err
	}
	_, err := e.conn.Read(make([]byte, 1))
	return expectError("Read after the last byte", err, io.EOF)
}
