package stream

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
)

// mixed is an outbox with every kind of chunk: 50 bytes on the heap, 150 in two pinned chunks,
// 60 in a placed part, and 40 more on the heap.
type mixed struct {
	*end
	data         []byte
	pinnedSource *pinnedSource
	part         buffer.Part
}

func newMixed(t *testing.T) mixed {
	a, _ := newPair(t, InitialWindow)
	m := mixed{end: a, data: pattern(300), pinnedSource: &pinnedSource{free: 2}}
	m.part = newPart(t, m.data[200:260])
	a.Out.PinnedSource = m.pinnedSource
	a.write(m.data[:50], false)
	a.write(m.data[50:200], true)
	a.Out.AppendPart(m.part, buffer.Remote{Addr: 1000, Key: 7}, true)
	a.write(m.data[260:], false)
	return m
}

func TestRunEndsWhereTheRouteChanges(t *testing.T) {
	m := newMixed(t)
	for _, want := range []struct {
		route Route
		n     int
	}{{Eager, 50}, {Rendezvous, 150}, {Direct, 60}, {Eager, 40}} {
		c, from := m.Out.Next()
		assert.Equal(t, want.route, c.Route())
		assert.Zero(t, from)
		assert.Equal(t, 30, m.Out.Run(30))
		require.Equal(t, want.n, m.Out.Run(1000))
		m.Out.SentFromChunk(want.n)
	}
}

func TestResendIsExactFromEveryOffset(t *testing.T) {
	for received := range 301 {
		m := newMixed(t)
		m.send(received / 2)
		m.peer.report()
		m.send(received - received/2)
		m.take(300 - received) // The link loses these.
		m.takeDue()

		m.Out.LinkEnded()
		m.wantDue(due.Transmit | due.WakeWriter)
		require.Equal(t, 2, m.pinnedSource.free)
		require.NoError(t, m.Out.Rewind(uint64(received)))
		m.wantDue(due.Transmit | due.WakeWriter | due.WakeAckWaiters)
		require.Equal(t, received < 260, retained(m.part))
		if received < 300 {
			c, _ := m.Out.Next()
			require.Equal(t, Eager, c.Route())
			require.Equal(t, 300-received, m.Out.Run(1000), "pinned chunks and places end with their link")
		}

		m.send(m.Sendable())
		require.Equal(t, m.data, m.peer.read(1000), "from offset %d", received)
	}
}

func TestRewindGoesBackOverChunksThatWereSent(t *testing.T) {
	m := newMixed(t)
	m.take(270)
	m.take(30)
	require.NoError(t, m.Out.Rewind(10))
	assert.Equal(t, m.data[10:], m.take(290))
}

func TestRewindRefusesAnOffsetThatCannotBeTrue(t *testing.T) {
	m := newMixed(t)
	m.send(10)
	m.peer.report()
	m.send(10)
	assert.Error(t, m.Out.Rewind(9))
	assert.Error(t, m.Out.Rewind(21))
	assert.Equal(t, m.data[20:], m.take(280))
}

func TestMemoryGoesBackOnlyWhenAllItsBytesAreAcknowledged(t *testing.T) {
	m := newMixed(t)
	acknowledge := func(n int) {
		m.send(n)
		m.peer.report()
	}
	assert.Equal(t, 240, m.Out.UnackedCopies())
	acknowledge(149)
	assert.Zero(t, m.pinnedSource.free)
	acknowledge(1)
	assert.Equal(t, 1, m.pinnedSource.free)
	acknowledge(109)
	assert.False(t, m.Out.HoldsPinned())
	assert.True(t, retained(m.part))
	acknowledge(1)
	assert.False(t, retained(m.part))
	assert.Equal(t, 40, m.Out.UnackedCopies())
}

func TestChunkThatARequestReadsOutlivesTheOutbox(t *testing.T) {
	m := newMixed(t)
	m.send(50)
	c, _ := m.Out.Next()
	c.Retain()
	m.Release()
	assert.False(t, retained(m.part))
	assert.Equal(t, m.data[50:150], c.Data)
	assert.Equal(t, 1, m.pinnedSource.free)
	c.Release()
	assert.Equal(t, 2, m.pinnedSource.free)
}

func TestLargeWriteWaitsForPinnedMemoryOnlyIfOneWillComeBack(t *testing.T) {
	a, b := newPair(t, InitialWindow)
	l := &pinnedSource{}
	a.Out.PinnedSource = l
	assert.Equal(t, 150, a.write(pattern(150), true), "no pinned chunk is out")

	l.free = 1
	assert.Equal(t, pinnedSize, a.write(pattern(150), true))
	a.wantDue(due.Transmit | due.Tick)
	a.send(a.Sendable())
	assert.True(t, b.ReportDue(), "the writer has asked for its pinned chunk back")

	l.paused = true
	assert.Equal(t, 50, a.write(pattern(50), true), "the link wants no more pinned chunks")
}

func TestOutboxIsBoundedWhateverThePeerOffers(t *testing.T) {
	a, b := newPair(t, 8*MaxWindow)
	assert.Equal(t, MaxWindow, a.write(pattern(MaxWindow+1), false))
	a.send(a.Sendable())
	assert.True(t, b.ReportDue(), "only an acknowledgement can make room")
	b.report()
	assert.Equal(t, MaxWindow, a.Out.Room())
}

func TestAppendPassesTheByteWindowAndSendingDoesNot(t *testing.T) {
	a, b := newPair(t, 100)
	data := pattern(130)
	a.Out.Append(data, false)
	require.Equal(t, 100, a.Sendable())
	assert.Equal(t, 100, a.Out.Run(1000))
	a.send(100)
	assert.Equal(t, data[:100], b.read(100))
	b.report()
	a.send(a.Sendable())
	assert.Equal(t, data[100:], b.read(100))
}

func TestWriteThatIsSentAtOnceKeepsItsOrderAndCanBeResent(t *testing.T) {
	a, _ := newPair(t, 100)
	a.Out.PinnedSource = &pinnedSource{free: 1}
	a.write([]byte("held "), true)
	assert.False(t, a.Out.CanSendAtOnce(1), "unsent bytes are before it")
	a.take(5)
	a.Out.Coming = 1
	assert.False(t, a.Out.CanSendAtOnce(1), "a write is under way")
	a.Out.Coming = 0
	assert.False(t, a.Out.CanSendAtOnce(96))
	assert.True(t, a.Out.CanSendAtOnce(95))

	a.Out.AppendSent([]byte("at "))
	a.Out.AppendSent([]byte("once"))
	assert.Zero(t, a.Sendable())
	require.NoError(t, a.Out.Rewind(0))
	assert.Equal(t, 5, a.Out.Run(100), "a short write does not go into a pinned chunk")
	assert.Equal(t, "held at once", string(a.take(a.Sendable())))
}

func TestPingpongKeepsOneChunkUntilATick(t *testing.T) {
	a, b := newPair(t, InitialWindow)
	for _, word := range []string{"one", "two", "three"} {
		a.write([]byte(word), false)
		a.send(len(word))
		assert.Equal(t, word, string(b.read(10)))
		b.report()
		require.NotNil(t, a.Out.chunks.head)
	}
	a.Tick()
	assert.Nil(t, a.Out.chunks.head)
}
