package conn

import (
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

// A stallingSocket calls stall after its first write.
type stallingSocket struct {
	net.Conn
	stall func()
}

func (s *stallingSocket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if stall := s.stall; stall != nil {
		s.stall = nil
		stall()
	}
	return n, err
}

// The dial has returned by then, so nobody would dial again.
func TestAClientIsNotEvictedAfterTheLastLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport, err := NewTransport(Config{Mode: TCPOnly})
		require.NoError(t, err)
		defer transport.Close()
		dialled, accepted := testbed.Sockets(0)
		go func() {
			_, err := transport.MessageClient(t.Context(), dialled)
			assert.NoError(t, err)
		}()

		place, evicted := seatOf(t.Context()), false
		_, err = transport.handshakeAsListener(withSeat(t.Context(), place), &stallingSocket{accepted, func() {
			time.Sleep(idleWithoutVerdict + time.Millisecond)
			evicted = place.lobby.evict()
			synctest.Wait()
		}}, true)
		assert.True(t, evicted)
		assert.NoError(t, err)
	})
}
