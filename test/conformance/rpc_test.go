package conformance

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// These are the promises that an RPC layer builds on. They hold with a peer of any release.
var rpcPromises = []messagePromise{
	{"headers go with plain calls", headersGoWithPlainCalls},
	{"Discard drops one message", discardDropsOneMessage},
	{"Discard spares the message behind one that was withdrawn", discardSparesTheMessageBehind},
	{"Done tells of the end", doneTellsOfTheEnd},
	{"a section waits for its own send", sectionWaitsForItsOwnSend},
	{"Close delivers a run of buffers", closeDeliversARunOfBuffers},
}

// halfClosePromise needs both ends to have queued offers.
var halfClosePromise = messagePromise{"CloseWrite ends only the messages of one side", closeWriteEndsOnlyMessages}

// offerPromise also needs bodies to go in place. A copy takes the quota that other messages would need.
var offerPromise = messagePromise{"a waiting offer holds up no other send", waitingOfferHoldsUpNoSend}

// overQuota is the size of a body that cannot be sent until the peer receives.
const overQuota = 600 * KiB

// peek waits for the next message, which must have a body, and returns its header.
func peek(r *rig.MessageRig, c *conn.MessageConn) string {
	header, _, err := c.ReceiveWithHeader(r.Ctx, nil, nil)
	var short *conn.ShortBufferError
	require.ErrorAs(r, err, &short)
	return string(header)
}

func headersGoWithPlainCalls(r *rig.MessageRig) {
	a, b := r.Pair()
	data, longest := testbed.Bytes(1, 70*KiB), testbed.Bytes(2, conn.MaxHeader)
	require.ErrorIs(r, a.SendWithHeader(r.Ctx, make([]byte, conn.MaxHeader+1)), conn.ErrTooLarge)
	require.NoError(r, errors.Join(
		a.SendWithHeader(r.Ctx, []byte("parts"), data[:5], nil, data[5:]), a.SendWithHeader(r.Ctx, longest), a.Send(r.Ctx, data[:9])))

	assert.Equal(r, "parts", peek(r, b))
	room, p := make([]byte, 8), make([]byte, len(data))
	header, n, err := b.ReceiveWithHeader(r.Ctx, room, p)
	require.NoError(r, errors.Join(err, rig.CheckBytes(p[:n], 1, len(data))))
	assert.Equal(r, "parts", string(header))
	assert.Same(r, &room[0], &header[0])

	header, n, err = b.ReceiveWithHeader(r.Ctx, room, nil)
	require.NoError(r, err)
	assert.Equal(r, longest, header)
	assert.Zero(r, n)

	header, n, err = b.ReceiveWithHeader(r.Ctx, header, p)
	require.NoError(r, errors.Join(err, rig.CheckBytes(p[:n], 1, 9)))
	assert.Empty(r, header)
}

func discardDropsOneMessage(r *rig.MessageRig) {
	a, b := r.Pair()
	require.ErrorIs(r, b.Discard(r.Briefly()), context.DeadlineExceeded)
	source := r.Kept(r.Client, 1, overQuota)
	for i, send := range []func() error{
		func() error { return a.Send(r.Ctx, source.Bytes()[:1]) },
		func() error { return a.Send(r.Ctx, source.Bytes()) },
		func() error { return a.SendBuffer(r.Ctx, nil, rig.Whole(source)) },
	} {
		for _, seenFirst := range []bool{false, true} {
			sent := rig.Start(func() error { return errors.Join(send(), a.Send(r.Ctx, testbed.Bytes(i, 20))) })
			if seenFirst {
				peek(r, b)
			}
			require.NoError(r, errors.Join(b.Discard(r.Ctx), r.Expect(b, i, 20), sent()))
		}
	}
	require.NoError(r, source.Wait(r.Ctx))
	assert.Zero(r, a.Stats().Direct.Bytes)

	// The message that was seen is the one that goes, even if its sender has given up on it.
	ctx, giveUp := context.WithCancel(r.Ctx)
	sent := rig.Start(func() error { return a.SendWithHeader(ctx, []byte("gone"), source.Bytes()) })
	require.Equal(r, "gone", peek(r, b))
	giveUp()
	require.ErrorIs(r, sent(), context.Canceled)
	sent = rig.Start(func() error { return errors.Join(a.Send(r.Ctx, testbed.Bytes(5, 20)), a.Close()) })
	require.NoError(r, errors.Join(b.Discard(r.Ctx), r.Expect(b, 5, 20), sent()))
	require.Equal(r, io.EOF, b.Discard(r.Ctx))
}

// The sender gives up while a receive is waiting for the body, and that receive fails later.
func discardSparesTheMessageBehind(r *rig.MessageRig) {
	a, b := r.Pair()
	ctx, giveUp := context.WithCancel(r.Ctx)
	source, sink := r.Kept(r.Client, 1, overQuota), make([]byte, overQuota)
	part := rig.Whole(source)
	first := rig.Start(func() error { return a.SendBuffer(ctx, nil, part) })
	withdraw := sync.OnceFunc(func() {
		giveUp()
		assert.ErrorIs(r, first(), context.Canceled)
	})
	peek(r, b)
	_, err := b.ReceiveFunc(r.Briefly(), func([]byte, int) []byte {
		withdraw()
		return sink
	})
	withdraw() // On a slow machine the receive may have ended before it could choose.
	require.ErrorIs(r, err, context.DeadlineExceeded)

	sent := rig.Start(func() error {
		return errors.Join(a.Send(r.Ctx, testbed.Bytes(2, 20)), a.Send(r.Ctx), a.Send(r.Ctx, testbed.Bytes(3, 20)))
	})
	require.NoError(r, errors.Join(b.Discard(r.Ctx), r.Expect(b, 2, 20)))
	require.NoError(r, errors.Join(b.Discard(r.Ctx), r.Expect(b, 3, 20), sent(), part.Release()))
}

func doneTellsOfTheEnd(r *rig.MessageRig) {
	a, b := r.Pair()
	done := b.Done()
	require.NoError(r, errors.Join(a.Send(r.Ctx, testbed.Bytes(1, 10)), r.Expect(b, 1, 10), a.Err(), b.Err()))
	select {
	case <-done:
		r.Fatal("a live connection is done")
	default:
	}

	require.NoError(r, errors.Join(a.Send(r.Ctx, testbed.Bytes(2, 10)), a.Close()))
	rig.Within(r, a.Done())
	require.ErrorIs(r, a.Err(), net.ErrClosed)
	rig.Within(r, done) // No call is under way there, and a message is waiting.
	require.Equal(r, io.EOF, b.Err())
	require.NoError(r, errors.Join(r.Expect(b, 2, 10), b.Close()))
	require.Equal(r, io.EOF, b.Err())
}

func sectionWaitsForItsOwnSend(r *rig.MessageRig) {
	a, b := r.Pair()
	arena := r.Kept(r.Client, 1, 2*overQuota)
	first, second := arena.Section(0, overQuota), arena.Section(overQuota, 2*overQuota)
	sent := rig.Start(func() error { return a.SendBuffer(r.Ctx, nil, rig.Whole(first)) })
	require.NoError(r, errors.Join(r.Expect(b, 1, overQuota), sent()))
	sent = rig.Start(func() error { return a.SendBuffer(r.Ctx, nil, rig.Whole(second)) })
	peek(r, b)

	require.NoError(r, first.Wait(r.Ctx))
	require.ErrorIs(r, second.Wait(r.Briefly()), context.DeadlineExceeded)
	require.NoError(r, errors.Join(b.Discard(r.Ctx), sent(), second.Wait(r.Ctx)))
	require.NoError(r, errors.Join(first.Release(), second.Release(), arena.Wait(r.Ctx)))
}

// The peer stops receiving in mid-run. Each send that has returned nil must still arrive.
func closeDeliversARunOfBuffers(r *rig.MessageRig) {
	a, b := r.Pair()
	const n, received, all = 100 * KiB, 3, 7
	sent := rig.Start(func() (err error) {
		for i := 0; i < all && err == nil; i++ {
			err = a.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, i, n))
		}
		return errors.Join(err, a.Close())
	})
	for i := range all {
		if i == received {
			require.NoError(r, sent())
		}
		require.NoError(r, r.Expect(b, i, n))
	}
	_, err := b.Receive(r.Ctx)
	require.Equal(r, io.EOF, err)
}

func closeWriteEndsOnlyMessages(r *rig.MessageRig) {
	a, b := r.Pair()
	memory, h := r.Expose(b, 8, rig.MayAll)
	_, back := r.Open(a, r.Kept(r.Client, 4, 100), conn.MayGet)
	source := r.Kept(r.Client, 2, overQuota)
	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(1, 10)))
	part := rig.Whole(source)
	waiting := rig.Start(func() error { return a.SendBuffer(r.Ctx, nil, part) })
	require.NoError(r, r.Expect(b, 1, 10))
	peek(r, b)

	require.NoError(r, errors.Join(a.CloseWrite(), a.CloseWrite()))
	require.ErrorIs(r, waiting(), syscall.EPIPE)
	require.NoError(r, errors.Join(part.Release(), source.Wait(r.Ctx)))
	require.ErrorIs(r, a.Send(r.Ctx), syscall.EPIPE)
	for range 2 {
		_, err := b.Receive(r.Ctx)
		require.Equal(r, io.EOF, err)
	}

	// These replies need the half-closed side to return quota, and to answer an offer.
	replied := rig.Start(func() error {
		return errors.Join(b.Send(r.Ctx, source.Bytes()), b.SendBuffer(r.Ctx, nil, r.Alloc(r.Server, 3, overQuota)), b.CloseWrite())
	})
	require.NoError(r, errors.Join(r.Expect(a, 2, overQuota), r.Expect(a, 3, overQuota), replied()))
	require.Equal(r, io.EOF, a.Discard(r.Ctx))

	got := make([]byte, 100)
	_, err := a.FetchAdd(r.Ctx, h, 0, 7)
	require.NoError(r, errors.Join(err, b.Get(r.Ctx, back, 0, got), rig.CheckBytes(got, 4, 100), a.Err(), b.Err()))
	require.NoError(r, errors.Join(a.Close(), b.Close(), memory.Wait(r.Ctx)))
	assert.EqualValues(r, 7, rig.Numbers[uint64](memory)[0])
	require.ErrorIs(r, a.CloseWrite(), net.ErrClosed)
}

func waitingOfferHoldsUpNoSend(r *rig.MessageRig) {
	a, b := r.Pair()
	source := r.Kept(r.Client, 1, overQuota)
	send := func() error { return a.SendBuffer(r.Ctx, nil, rig.Whole(source)) }
	first := rig.Start(send)
	peek(r, b)
	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(2, 10)))
	withdrawn := r.Alloc(r.Client, 3, overQuota)
	require.ErrorIs(r, a.SendBuffer(r.Briefly(), nil, withdrawn), context.DeadlineExceeded)
	require.NoError(r, errors.Join(withdrawn.Wait(r.Ctx), withdrawn.Release()))
	second, third := rig.Start(send), rig.Start(send)

	require.NoError(r, errors.Join(r.Expect(b, 1, overQuota), r.Expect(b, 2, 10), b.Discard(r.Ctx), r.Expect(b, 1, overQuota)))
	require.NoError(r, errors.Join(first(), second(), third(), source.Wait(r.Ctx)))
	assert.EqualValues(r, 2*overQuota, a.Stats().Direct.Bytes)
	assert.EqualValues(r, 10, a.Stats().BytesCopied, "the discarded body was not transferred")
}

func closeWriteIsRefused(r *rig.MessageRig) {
	a, b := r.Pair()
	for _, pair := range [][2]*conn.MessageConn{{a, b}, {b, a}} {
		require.ErrorIs(r, pair[0].CloseWrite(), errors.ErrUnsupported)
		require.NoError(r, errors.Join(pair[0].Send(r.Ctx, testbed.Bytes(1, 10)), r.Expect(pair[1], 1, 10)))
	}
}
