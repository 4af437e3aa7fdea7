package message_test

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

type noMemory struct{}

func (noMemory) Map(int) (buffer.Mapping, error)   { return nil, syscall.ENOMEM }
func (noMemory) Adopt([]byte, bool) buffer.Mapping { return nil }

// A Receive gives up with no memory to keep the body in, and the link's drain brings the rest.
func TestBodyThatCouldNotBeKeptIsNeverReceived(t *testing.T) {
	var work due.Set
	s := stream.New(message.ByteWindow, message.ByteWindow, &work)
	c := message.New(s, &work, message.Config{Pool: buffer.NewPool(noMemory{}), MaxMessage: 1 << 20})
	arrive := func(p []byte) {
		require.NoError(t, s.Arrived(len(p), 0, 0, 0))
		s.Deliver(p, false)
	}
	body := bytes.Repeat([]byte{7}, 40<<10)
	arrive(append((&wire.Item{Tag: wire.Whole, Payload: len(body)}).Append(nil), body[:39<<10]...))

	_, _, ok := c.Receiver.Header()
	require.True(t, ok)
	dst := &message.Destination{Bytes: make([]byte, len(body))}
	require.NoError(t, c.Receiver.Prepare(dst))
	require.Equal(t, message.Incomplete, c.Receiver.Step(dst))
	c.Receiver.GiveUp(dst)
	require.True(t, s.End.Ended())

	arrive(body[39<<10:])
	require.ErrorIs(t, c.Receiver.Prepare(dst), syscall.ENOMEM)
}
