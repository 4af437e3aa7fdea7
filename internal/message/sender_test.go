package message

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

func TestBodyIsGatheredFromItsSlicesAtEverySize(t *testing.T) {
	a, b := newPair(t)
	for _, size := range []int{0, 1, maxItemBody + stream.ShortEnd, maxItemBody + stream.ShortEnd + 1, 3 * maxItemBody} {
		body := pattern(size)
		require.Equal(t, Sent, a.send(&Outgoing{Header: []byte("h"), Size: size}, nil, body[:size/3], nil, body[size/3:]))
		assert.Zero(t, a.stream.Out.Coming)
		a.settle()
		b.wantMessage("h", body)
		b.wantEmpty()
	}
	assert.EqualValues(t, 5*maxItemBody+2*stream.ShortEnd+2, a.Copied)
	assert.Equal(t, a.Copied, b.Copied)
}

func TestSenderWaitsForAQuarterOfTheQuota(t *testing.T) {
	a, b := newPair(t)
	const fit = 64
	body := pattern(quota/fit - fixedCost)
	for range fit {
		require.Equal(t, Sent, a.sendBytes("", body))
	}
	require.Equal(t, Blocked, a.sendBytes("", nil), "even an empty message has a cost")
	a.settle()
	a.woken()

	for range fit / 4 {
		require.Zero(t, b.stream.Sendable())
		b.wantMessage("", body)
	}
	b.carryAll()
	assert.Equal(t, due.WakeWriter, a.woken())
	assert.Equal(t, Sent, a.sendBytes("", body))
	assert.Error(t, a.Sender.roomArrived(quota/4-1), "the total never falls")
}

func TestMessageLargerThanTheQuotaFlowsToAWaitingReceive(t *testing.T) {
	a, b := newPair(t)
	body, dst := pattern(quota+quota/2), intoSlice(2*quota)
	require.Equal(t, Blocked, a.sendBytes("h", body))
	a.settle()
	require.Equal(t, Blocked, a.sendBytes("h", body))

	require.Equal(t, Incomplete, b.begin(dst))
	a.settle()
	require.Equal(t, Sent, a.sendBytes("h", body))
	a.settle()
	require.Equal(t, Received, b.Receiver.Step(dst))
	assert.Equal(t, body, dst.Bytes)
	b.wantEmpty()
}

func TestSenderAsksForAnAcknowledgementWhenTheOutboxIsFull(t *testing.T) {
	a, b := newPair(t)
	m := a.offer(make([]byte, stream.MaxWindow))
	b.begin(b.intoBuffer(stream.MaxWindow))
	a.settle()
	require.Equal(t, Sent, a.send(m))
	a.carryAll()
	a.Writer.Send(wire.Item{Tag: wire.Done}, nil)
	a.carryAll()
	require.False(t, a.stream.ReportDue())

	assert.Equal(t, Blocked, a.sendBytes("", nil))
	assert.True(t, a.stream.ReportDue())
	a.settle()
	assert.Equal(t, Sent, a.sendBytes("", nil))
}

func TestAbandonedMessageIsNeverSeen(t *testing.T) {
	a, b := newPair(t)
	require.Equal(t, Blocked, a.sendBytes("lost", pattern(2*quota)))
	a.Sender.Abandon()
	a.Sender.Abandon() // No message has begun, so this sends nothing.
	require.Equal(t, Sent, a.sendBytes("next", []byte("body")))
	a.settle()
	b.wantMessage("next", []byte("body"))
	b.wantEmpty()
}

func TestWriterDropsItemsOnceTheStreamIsClosed(t *testing.T) {
	a, _ := newPair(t)
	a.stream.CloseWrite()
	assert.False(t, a.Writer.CanSend())
	a.Receiver.SendRoom()
	assert.Zero(t, a.stream.Out.Written())
}
