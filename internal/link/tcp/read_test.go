package tcp

import (
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/wire"
)

func TestSocketThatEndsAnywhereIsAReset(t *testing.T) {
	for n := range wire.RecordSize + len("body") {
		a, b := newPair(t)
		a.write("body")
		a.writeBatch()
		a.socket.out.Truncate(n)
		_, _, err := b.records.Next()
		assert.Equal(t, syscall.ECONNRESET, err, "after %d bytes", n)
	}
}

func TestSocketErrorComesBare(t *testing.T) {
	a, _ := newPair(t)
	a.socket.failure = &net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}
	_, _, err := a.records.Next()
	assert.Equal(t, os.ErrDeadlineExceeded, err)
}

func TestImpossibleHeaderIsRefusedBeforeItsBodyIsRead(t *testing.T) {
	for _, r := range []wire.Record{{}, {Type: wire.Fin, Length: 1}, {Type: wire.Data, Length: wire.MaxBody + 1}} {
		a, _ := newPair(t)
		a.socket.in.Write(r.Append(nil))
		_, _, err := a.records.Next()
		assert.ErrorAs(t, err, new(MalformedError), "%+v", r)
	}
}
