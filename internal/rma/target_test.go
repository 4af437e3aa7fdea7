package rma

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

func TestKeyHasTheWindowsRightsAndNoMore(t *testing.T) {
	_, b := newLinkedPair(t)
	b.expose(8, wire.MayUpdate)
	b.expose(0, allRights)
	require.Empty(t, b.device.targets, "a device could do nothing with these")

	b.expose(1, wire.MayRead|wire.MayUpdate)
	b.expose(1, wire.MayWrite)
	assert.Equal(t, []*target{{key: 0, bytes: []byte{0}, read: true}, {key: 1, bytes: []byte{0}, write: true}}, b.device.targets)
}

func TestExposeIsWokenWhenItsKeyIsSettledEitherWay(t *testing.T) {
	for name, c := range map[string]struct {
		event func(*end)
		sent  []wire.Tag
	}{
		"the link has room":  {func(b *end) { b.device.full = false }, []wire.Tag{wire.Key}},
		"the device refuses": {func(b *end) { b.device.full, b.device.refuses = false, true }, nil},
		"the link ends":      {(*end).loseLink, nil},
	} {
		_, b := newLinkedPair(t)
		b.device.full = true
		w, _ := b.expose(8, allRights)
		var exposer caller
		w.Notify(&exposer)
		b.Advance()
		require.True(t, w.NeedsKey())
		require.Zero(t, exposer.wakes)

		c.event(b)
		b.Advance()
		assert.False(t, w.NeedsKey(), name)
		assert.Equal(t, 1, exposer.wakes, name)
		assert.Equal(t, c.sent, b.out.tags(), name)
	}
}

func TestNewLinkBringsNewKeys(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(1, allRights)
	a.loseLink()
	assert.True(t, b.device.targets[0].closed)

	a.LinkAttached(&a.device, 2)
	b.LinkAttached(&b.device, 2)
	b.settle()
	a.start(put(w, 0, "x"))
	require.Len(t, a.device.pending, 1)
	a.settle()
	assert.Equal(t, "x", string(memory.Bytes))
	assert.Len(t, b.device.targets, 2)
}

func TestRevocationWaitsForTheOperationsBeforeIt(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(1, allRights)
	other, _ := b.expose(1, allRights)
	var first, second, bystander caller
	other.Notify(&bystander)
	a.start(put(w, 0, "x"))
	b.Target.Revoke(w.ID()).Notify(&first)
	b.Target.Revoke(w.ID()).Notify(&second)
	require.Equal(t, []wire.Tag{wire.Revoke}, b.out.tags())
	b.deliver(1)
	assert.ErrorIs(t, a.result(a.submit(put(w, 0, "y"))), ErrRevoked)
	assert.Empty(t, a.out.sent)
	assert.True(t, retained(memory))

	a.settle()
	assert.True(t, w.Closed())
	assert.Equal(t, []int{1, 1, 0}, []int{first.wakes, second.wakes, bystander.wakes})
	assert.Equal(t, "x", string(memory.Bytes))
	assert.True(t, b.device.targets[0].closed)
	assert.False(t, retained(memory))
	assert.Nil(t, b.Target.Revoke(w.ID()))
	assert.ErrorIs(t, a.result(a.submit(put(w, 0, "y"))), ErrRevoked)
}

func TestOperationThatFindsItsWindowClosedFailsAlone(t *testing.T) {
	a, b := newPair(t)
	w, memory := b.expose(8, allRights)
	a.start(put(w, 0, "x"))
	update := a.submit(add(w, 1))
	b.Target.Revoke(w.ID()).Close()
	a.settle()

	assert.ErrorIs(t, a.result(update), ErrRevoked)
	flush := a.Initiator.Flush()
	assert.ErrorIs(t, flush.Result(), ErrRevoked)
	assert.Equal(t, make([]byte, 8), memory.Bytes)
	assert.False(t, retained(memory))
	assert.Empty(t, b.Target.windows)
	a.wantIdle()
}

func TestWithdrawnWindowLeavesNoKey(t *testing.T) {
	for _, full := range []bool{false, true} {
		_, b := newLinkedPair(t)
		b.device.full = full
		w, memory := b.expose(8, allRights)
		b.Target.Withdraw(w)
		assert.False(t, retained(memory))
		b.device.full = false
		b.settle()
		for _, target := range b.device.targets {
			assert.True(t, target.closed)
		}
		assert.Empty(t, b.Target.windows)
	}
}

func TestCloseAllWakesRevokersAndReleasesTheMemory(t *testing.T) {
	_, b := newLinkedPair(t)
	w, first := b.expose(8, allRights)
	_, second := b.expose(8, allRights)
	var revoker caller
	b.Target.Revoke(w.ID()).Notify(&revoker)
	b.Target.CloseAll()
	assert.Equal(t, 1, revoker.wakes)
	assert.False(t, retained(first) || retained(second))
}

func TestBothSidesCountWindowsTheSame(t *testing.T) {
	a, b := newPair(t)
	var w *Window
	for range maxWindows {
		w, _ = b.expose(0, allRights)
	}
	assert.Error(t, a.ItemArrived(&wire.Item{Tag: wire.Open, Args: [wire.MaxArgs]uint64{w.ID() + 1}}, nil))
	b.Target.Withdraw(w)
	_, err := b.Target.Expose(newPart(nil), allRights)
	assert.ErrorIs(t, err, ErrTooManyWindows, "the peer has not answered")
	b.settle()
	b.expose(0, allRights)
}

func TestItemsAboutTheWrongWindowAreRefused(t *testing.T) {
	a, b := newPair(t)
	w, _ := b.expose(8, allRights)
	about := func(tag wire.Tag, id uint64) *wire.Item { return &wire.Item{Tag: tag, Args: [wire.MaxArgs]uint64{id}} }
	assert.Error(t, a.ItemArrived(about(wire.Open, w.ID()), nil), "numbers count up")
	assert.Error(t, b.ItemArrived(about(wire.Revoked, w.ID()), nil), "it was not revoked")
	assert.Error(t, b.ItemArrived(about(wire.Revoked, w.ID()+1), nil))
	assert.False(t, w.Closed())
}
