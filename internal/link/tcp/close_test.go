package tcp

import (
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/wire"
)

func TestOnlyTheSenderOfAFinAckLingers(t *testing.T) {
	a, b := newPair(t)
	a.write("bye")
	a.stream.Close()
	assert.Equal(t, []wire.Type{wire.Data, wire.Fin}, types(a.send()))
	assert.Equal(t, []wire.Type{wire.FinAck}, types(b.send()))
	assert.Equal(t, net.ErrClosed, a.stream.End.Cause())

	assert.False(t, a.StopWriting())
	assert.True(t, b.StopWriting())
	b.Send(wire.Record{Type: wire.Probe}, nil)
	assert.False(t, b.HasRecords())

	b.stream.ProtocolError(io.ErrShortWrite)
	assert.False(t, b.StopWriting(), "a peer that breaks the rules is not waited for")
}

// A halfCloser is a socket that has CloseWrite.
type halfCloser struct {
	*socket
	refusal error
}

func (h halfCloser) CloseWrite() error { return h.refusal }

func TestSocketLingersOnlyIfItCanCloseOneHalf(t *testing.T) {
	deadline := time.Unix(1, 0)
	var able, refusing, unable socket
	New(halfCloser{socket: &able}, nil, nil).Linger(deadline)
	New(halfCloser{&refusing, syscall.ENOTCONN}, nil, nil).Linger(deadline)
	New(&unable, nil, nil).Linger(deadline)

	assert.Equal(t, socket{deadline: deadline}, able)
	assert.True(t, refusing.closed)
	assert.True(t, unable.closed)
}
