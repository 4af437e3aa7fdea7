package tcp

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

// A routeEnd is one end of a route, which holds records until the test lets them arrive.
type routeEnd struct {
	Route
	journal *Journal
	end     *end
	peer    *routeEnd
	in      bytes.Buffer
}

func newRoute(a, b *end, ja, jb *Journal) [2]*routeEnd {
	ra, rb := &routeEnd{journal: ja, end: a}, &routeEnd{journal: jb, end: b}
	ra.peer, rb.peer = rb, ra
	return [2]*routeEnd{ra, rb}
}

func (r *routeEnd) writeBatch() bool {
	b := NewBatch()
	defer b.Release()
	filled := r.journal.Fill(&r.Route, b)
	if filled {
		r.peer.in.Write(b.Bytes())
	}
	return filled
}

// takeRecord fails the test if a record is lost or repeated, since the stream checks offsets.
func (r *routeEnd) takeRecord() bool {
	if r.in.Len() == 0 {
		return false
	}
	var record wire.Record
	require.NoError(r.end.t, record.Parse((*[wire.RecordSize]byte)(r.in.Next(wire.RecordSize))))
	body := r.in.Next(int(record.Length))
	fresh, err := r.journal.Arrived(&r.Route, &record)
	require.NoError(r.end.t, err)
	if fresh {
		require.NoError(r.end.t, r.end.Process(&record, body))
	}
	return true
}

func TestJournalDeliversOnceWhicheverRoutesAreSlowOrFail(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, b := newPair(t)
		ja, jb := NewJournal(a.Link), NewJournal(b.Link)
		routes := [][2]*routeEnd{newRoute(a, b, ja, jb), newRoute(a, b, ja, jb)}
		var written [2]strings.Builder
		for step := range 200 {
			route, side := random.IntN(2), random.IntN(2)
			switch r := routes[route][side]; random.IntN(12) {
			case 0:
				routes[route] = newRoute(a, b, ja, jb) // What was on its way is lost.
			case 1:
				r.journal.Tick()
			case 2, 3:
				text := strings.Repeat(string(rune('a'+step%26)), 1+random.IntN(100))
				r.end.write(text)
				written[side].WriteString(text)
			case 4, 5, 6:
				r.writeBatch()
			default:
				r.takeRecord()
			}
		}

		last := routes[seed%2]
		for busy, rounds := true, 0; busy; rounds++ {
			require.Less(t, rounds, 1000, "receipts go on for ever")
			ja.Tick()
			jb.Tick()
			busy = last[0].writeBatch() || last[1].writeBatch() || last[0].takeRecord() || last[1].takeRecord()
		}
		require.Equal(t, written[0].String(), b.read(1<<16), "seed %d", seed)
		require.Equal(t, written[1].String(), a.read(1<<16), "seed %d", seed)
		require.False(t, ja.AwaitsReceipt() || jb.AwaitsReceipt(), "seed %d", seed)
	}
}

func TestJournalRefusesFalsePositions(t *testing.T) {
	const size = wire.RecordSize
	for name, records := range map[string][]wire.Record{
		"a gap":                       {{Type: wire.Mark, Offset: 1}},
		"a receipt for too much":      {{Type: wire.Mark, Ack: 2*size + 5}},
		"a receipt inside a record":   {{Type: wire.Mark, Ack: size}},
		"a record that is partly new": {{Type: wire.Update}, {Type: wire.Mark, Offset: 1}, {Type: wire.Update}},
	} {
		a, b := newPair(t)
		r := newRoute(a, b, NewJournal(a.Link), NewJournal(b.Link))[0]
		a.write("hello")
		r.writeBatch()
		for i, record := range records {
			_, err := r.journal.Arrived(&r.Route, &record)
			assert.Equal(t, i == len(records)-1, err != nil, "%s: record %d: %v", name, i, err)
		}
	}
}

func TestJournalStopsGrowingWithoutReceipts(t *testing.T) {
	a, b := newPair(t)
	r := newRoute(a, b, NewJournal(a.Link), NewJournal(b.Link))[0]
	for batches := 0; batches == 0 || r.writeBatch(); batches++ {
		require.Less(t, batches, 2*maxJournal/wire.MaxBody)
		a.Send(wire.Record{Type: wire.Switch}, make([]byte, wire.MaxBody))
	}
	for r.peer.in.Len() > 0 {
		var record wire.Record
		require.NoError(t, record.Parse((*[wire.RecordSize]byte)(r.peer.in.Next(wire.RecordSize))))
		r.peer.in.Next(int(record.Length))
		_, err := r.peer.journal.Arrived(&r.peer.Route, &record)
		require.NoError(t, err)
	}
	require.True(t, r.peer.writeBatch() && r.takeRecord())
	assert.True(t, r.writeBatch(), "a receipt has made room")
}
