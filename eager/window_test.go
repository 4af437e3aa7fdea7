package eager

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func transfer(t *testing.T, from, to *Window, n int) Report {
	from.Write(n)
	from.Send(n)
	report := from.Report()
	require.NoError(t, to.Receive(n))
	require.NoError(t, to.Reported(report))
	return report
}

func TestOnlyAReportedWindowMayBeUsed(t *testing.T) {
	a, b := NewWindow(10, 100), NewWindow(100, 10)
	assert.False(t, transfer(t, &a, &b, 99).Blocked)
	assert.True(t, transfer(t, &a, &b, 1).Blocked)
	b.Read(30)
	b.Grow(20)
	assert.EqualError(t, b.Receive(1), "1 bytes with room for 0 in the window")
	assert.Error(t, b.Receive(-1))

	transfer(t, &b, &a, 0)
	assert.EqualValues(t, 150, a.Limit())
	transfer(t, &a, &b, 50)
	assert.Equal(t, b.Size(), b.Unread())
}

func TestAcknowledgementOfUnsentBytesIsRefused(t *testing.T) {
	w := NewWindow(100, 100)
	w.Write(10)
	w.Send(5)
	assert.EqualError(t, w.Reported(Report{Ack: 6}), "an acknowledgement of 6 bytes when 5 were sent")
}

func TestStaleReportChangesNothing(t *testing.T) {
	w := NewWindow(100, 100)
	w.Write(10)
	w.Send(10)
	require.NoError(t, w.Reported(Report{Ack: 10, Limit: 110}))
	before := w
	require.NoError(t, w.Reported(Report{Ack: 5, Limit: 105}))
	assert.Equal(t, before, w)
}

func TestReportIsDueAtAQuarterOfTheWindow(t *testing.T) {
	a, b := NewWindow(100, 100), NewWindow(100, 100)
	for _, step := range []func(int){func(n int) { transfer(t, &a, &b, n) }, b.Read, b.Grow} {
		step(24)
		assert.False(t, b.ReportDue())
		step(10)
		assert.True(t, b.ReportDue())
		transfer(t, &b, &a, 0)
		assert.False(t, a.ReportDue() || b.ReportDue())
	}
}

func TestAckUpToMakesOneReportDue(t *testing.T) {
	a, b := NewWindow(100, 100), NewWindow(100, 100)
	transfer(t, &a, &b, 3)
	require.Less(t, b.toldAck, b.received)
	require.False(t, b.ReportDue())
	b.AckUpTo(3)
	require.True(t, b.ReportDue())
	transfer(t, &b, &a, 0)
	b.AckUpTo(3)
	assert.Equal(t, b.received, b.toldAck)
	assert.False(t, b.ReportDue())
	assert.EqualValues(t, 3, a.Acked())
}

func TestRequestForAnAckRidesOnTheLastByteAndIsRepeatedAfterARewind(t *testing.T) {
	w := NewWindow(100, 100)
	w.Write(10)
	w.AskAck()
	for range 2 {
		w.Send(w.Unsent() - 1)
		assert.False(t, w.Report().AckNow)
		w.Send(1)
		assert.True(t, w.Report().AckNow)
		assert.False(t, w.Report().AckNow)
		require.NoError(t, w.Rewind(4))
		assert.Equal(t, 6, w.Unsent())
	}
}

func TestRewindMustLieBetweenAckedAndSent(t *testing.T) {
	w := NewWindow(100, 100)
	w.Write(20)
	w.Send(10)
	require.NoError(t, w.Reported(Report{Ack: 5}))
	for offset := range uint64(21) {
		after := w
		if err := after.Rewind(offset); offset < 5 || offset > 10 {
			assert.ErrorContains(t, err, "outside 5 to 10")
			assert.Equal(t, w, after)
		} else {
			require.NoError(t, err)
			assert.Equal(t, [3]uint64{offset, offset, 20}, [3]uint64{after.Acked(), after.Sent(), after.Written()})
		}
	}
}
