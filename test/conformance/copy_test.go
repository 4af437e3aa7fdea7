package conformance

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A bufferSpy is a stream that notes the memory it is asked to fill or check. A
// copy goes through one buffer again and again; a connection that hands over the
// memory in which the bytes wait shows a new one each time.
type bufferSpy struct {
	*testbed.Stream
	calls   int
	buffers map[*byte]bool
}

func newBufferSpy() *bufferSpy {
	return &bufferSpy{Stream: testbed.NewStream(1), buffers: map[*byte]bool{}}
}

func (s *bufferSpy) note(p []byte) []byte {
	s.calls++
	s.buffers[&p[0]] = true
	return p
}

func (s *bufferSpy) Read(p []byte) (int, error)  { return s.Stream.Read(s.note(p)) }
func (s *bufferSpy) Write(p []byte) (int, error) { return s.Stream.Write(s.note(p)) }

func TestReadFromAndWriteToUseTheConnectionsMemory(t *testing.T) {
	const n = 256 * KiB
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	a, b := r.Pair()
	source, sink := newBufferSpy(), newBufferSpy()

	r.Fabric.Mute() // Nothing is acknowledged, so the sender must keep it all.
	_, err := a.(io.ReaderFrom).ReadFrom(io.LimitReader(source, n))
	require.NoError(t, err)
	r.Fabric.Repair()
	require.NoError(t, a.Close())
	written, err := b.(io.WriterTo).WriteTo(sink)
	require.NoError(t, err)
	require.EqualValues(t, n, written)

	for _, spy := range []*bufferSpy{source, sink} {
		assert.Greater(t, spy.calls, 4)
		assert.Len(t, spy.buffers, spy.calls)
	}
}

type endedWriter struct{}

func (endedWriter) Write([]byte) (int, error) { return 0, io.EOF } // as a closed SSH channel does

func TestCopyOnTCPReportsItsWritersEOF(t *testing.T) {
	client, server := rig.Simulate(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}).Pair()
	require.NoError(t, testbed.Send(server, 1, 5, 5))
	_, err := io.Copy(endedWriter{}, client)
	assert.ErrorIs(t, err, io.EOF)
}
