package hostile

import (
	"io"
	"math"
	"net"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

func (s *testServer) admitWith(features wire.Features, strict bool) (*rogue, net.Conn) {
	terms := wire.Terms{Version: wire.Version, Window: MiB, Features: features, Strict: strict}
	return s.accept(newRogueWith(s.T, terms, s.rogueHost, s.device, s.dial()))
}

func lastFin(end uint64) wire.Record {
	return wire.Record{Type: wire.Fin, Flags: wire.Closed, Offset: end}
}

func sendFalseTails(s *testServer) {
	for _, c := range []struct {
		text     string
		features wire.Features
		strict   bool
		fin      wire.Record
		from     uint64
		pieces   int
	}{
		{"not agreed on", 0, false, lastFin(MiB), 0, 1},
		{"not agreed on", wire.TailAtClose, true, lastFin(MiB), 0, 1},
		{"has not closed", wire.TailAtClose, false, wire.Record{Type: wire.Update}, 0, 1},
		{"has not closed", wire.TailAtClose, false, wire.Record{Type: wire.Fin, Offset: MiB}, 0, 1},
		{"a tail from offset 1 ", wire.TailAtClose, false, lastFin(MiB), 1, 1},
		{"a tail from offset 18446744073709551615", wire.TailAtClose, false, lastFin(MiB), math.MaxUint64, 1},
		{"ends at 5", wire.TailAtClose, false, lastFin(5), 0, 1},
		{"in the window", wire.TailAtClose, false, lastFin(MiB), 0, 9},
	} {
		r, victim := s.admitWith(c.features, c.strict)
		require.NoError(s, r.record(c.fin, nil))
		for range c.pieces {
			tail := wire.Record{Type: wire.Tail, Offset: c.from + uint64(r.stream.Offset)}
			_ = r.record(tail, r.next(wire.MaxBody)) // The victim may have hung up.
		}
		// Reading any sooner would open the window.
		testbed.Eventually(s, "the connection has ended", func() bool { return rig.HasEnded(victim) })
		_, err := io.Copy(testbed.NewStream(rogueSeed), victim)
		assert.ErrorIs(s, err, syscall.EPROTO, c.text)
		assert.ErrorContains(s, err, c.text)
		r.hangUp()
	}
}

// A tail cannot change bytes that have arrived, and its first piece ends the rogue's keys.
func writeAfterATail(s *testServer) {
	r, victim := s.admitWith(wire.TailAtClose, false)
	target := r.borrow(100 * KiB)
	r.sync()
	require.NoError(s, r.record(lastFin(200), nil))
	changed := ^testbed.Bytes(rogueSeed, 1)[0]
	require.NoError(s, r.record(wire.Record{Type: wire.Tail}, append([]byte{changed}, r.next(99)...)))
	require.NoError(s, testbed.Expect(victim, rogueSeed, 100))
	refusedWrite(r, r.write(target, make([]byte, KiB)))

	r.hangUp()
	_, err := victim.Read(make([]byte, 1))
	assert.ErrorIs(s, err, syscall.ECONNRESET, "a tail that is cut short is no clean end")
}
