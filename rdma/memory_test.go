package rdma

import (
	"bytes"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

func (r *rig) mapOn(h *Host, n int) *Memory {
	m, err := h.Map(n)
	require.NoError(r, err)
	r.Cleanup(m.Close)
	return m
}

func pinnedBy(h *Host) int64 {
	pinned, _ := h.Pinned()
	return pinned
}

func (e *end) mustPin(m *Memory) *Pin {
	e.r.Helper()
	p, err := e.Pin(m)
	require.NoError(e.r, err)
	return p
}

func TestPinIsSharedAndOutlastsItsUseByAMinute(t *testing.T) {
	onMLX5(t, func(r *rig) {
		m, a, b := r.mapOn(r.client, 100*kib+1), r.mustLone(), r.mustLone()
		before, registered := pinnedBy(r.client), r.clientSim.Count("Register")
		first, second := a.mustPin(m), b.mustPin(m)
		assert.Equal(r, before+pagesOf(m.Bytes()), pinnedBy(r.client))
		first.Release()
		time.Sleep(time.Minute)
		assert.Equal(r, 1, r.clientSim.Live().Regions, "it is in use")

		second.Release()
		for range 10 {
			time.Sleep(tidyEvery / 2)
			a.mustPin(m).Release()
		}
		assert.Equal(r, registered+1, r.clientSim.Count("Register"))
		time.Sleep(pinsIdleFor - tidyEvery)
		assert.Equal(r, 1, r.clientSim.Live().Regions, "memory is not short")
		time.Sleep(3 * tidyEvery)
		assert.Equal(r, before, pinnedBy(r.client))
	})
}

func TestIdlePinsMakeRoomAndBusyOnesDoNot(t *testing.T) {
	onMLX5(t, func(r *rig) {
		r.client = r.client.WithBudget(4096 * kib) // A quarter of that may be lent.
		first, second, e := r.mapOn(r.client, 600*kib), r.mapOn(r.client, 600*kib), r.mustLone()

		e.mustPin(first).Release()
		_, err := e.Pin(r.mapOn(r.client, 2048*kib))
		require.ErrorIs(r, err, ErrNoLoan)
		assert.False(r, r.client.Pressed(), "no recall could make room for that")
		assert.Equal(r, 1, r.clientSim.Live().Regions, "nor could unpinning what is idle")

		busy := e.mustPin(first)
		_, err = e.Pin(second)
		require.ErrorIs(r, err, ErrNoLoan)
		assert.True(r, r.client.Pressed())
		busy.Release()
		e.mustPin(second).Release()
		assert.Equal(r, 1, r.clientSim.Live().Regions)
	})
}

func TestMemoryThatADeviceRefusesIsLeftAloneForAWhile(t *testing.T) {
	onMLX5(t, func(r *rig) {
		m, e := r.mapOn(r.client, kib), r.mustLone()
		registered := r.clientSim.Count("Register")
		r.clientSim.Fail("Register", syscall.EFAULT, 1)
		for range 3 {
			_, err := e.Pin(m)
			require.ErrorIs(r, err, ErrNoLoan)
		}
		assert.Equal(r, registered+1, r.clientSim.Count("Register"))
		e.mustPin(r.mapOn(r.client, kib)).Release()
		time.Sleep(shrunkFor)
		e.mustPin(m).Release()
	})
}

func TestGoMemoryAndAnotherHostsAreNeverRegistered(t *testing.T) {
	onMLX5(t, func(r *rig) {
		e := r.mustLone()
		registered := r.clientSim.Count("Register")
		memories := []*Memory{r.mapOn(r.server, kib)}
		if _, err := verbs.System(); !errors.Is(err, errors.ErrUnsupported) { // Only cgo can tell, and only it needs to.
			memories = append(memories, r.client.Adopt(make([]byte, 4096*kib)[9:], false), r.client.Adopt(make([]byte, 8), true))
		}
		for _, m := range memories {
			_, err := e.Pin(m)
			assert.ErrorIs(r, err, ErrNoLoan)
			_, err = e.Grant(m, m.Bytes(), true, false)
			assert.ErrorIs(r, err, ErrNoLoan)
		}
		assert.Equal(r, registered, r.clientSim.Count("Register"))
	})
}

func TestClosingAdoptedMemoryUnpinsItAndLeavesItMapped(t *testing.T) {
	onMLX5(t, func(r *rig) {
		owner := r.mapOn(r.client, 8*kib)
		m := r.client.Adopt(owner.Bytes()[100:], false)
		r.mustLone().mustPin(m).Release()
		m.Close()
		assert.Zero(r, r.clientSim.Live().Regions)
		clear(owner.Bytes()) // This faults if it was unmapped.
	})
}

// grantOpensJustItsBytes writes from pinned memory to the middle of a mapping, and
// then in each way that must fail.
func grantOpensJustItsBytes(r *rig) {
	writeAroundAGrant(r, false)
	writeAroundAGrant(r, true) // A registration of the whole mapping is now there to be shared.
}

func writeAroundAGrant(r *rig, kept bool) {
	const from, n = 100, 5000
	source, sink := r.mapOn(r.client, n), r.mapOn(r.server, 3*n)
	if kept {
		require.NoError(r, r.server.keep(r.Context(), sink, Selector{}, func() bool { return true }))
	}
	copy(source.Bytes(), pattern(n))
	for _, c := range []struct {
		shift         int
		write, revoke bool
		lands         bool
	}{{write: true, lands: true}, {write: true, shift: 1}, {write: true, shift: -1}, {write: true, revoke: true}, {}} {
		clear(sink.Bytes())
		client, server := r.connect()
		target, err := server.Grant(sink, sink.Bytes()[from:from+n], !c.write, c.write)
		require.NoError(r, err)
		if server.targets = append(server.targets, target); target.NeedsBind() {
			require.NoError(r, server.Bind(0, target))
		}
		server.sendTo(client, Floor, []byte("the key"))
		write := Send{Op: OpWrite, Flags: Signalled, Len: n, RemoteAddr: target.Addr() + uint64(c.shift), RKey: target.Key()}
		if c.revoke {
			server.revoke(target)
		}

		pin := client.mustPin(source)
		write.Addr, write.LKey = pin.Locate(source.Bytes())
		client.receive(Floor)
		require.NoError(r, client.Post(nil, []Send{write}, nil))
		status := client.next().Status
		if c.lands {
			client.sendTo(server, Floor, []byte("written"))
		} else if status == 0 && client.dev.attr.IWARP {
			status = client.next().Status // The refusal comes later there, and flushes the receive.
		}
		assert.Equal(r, c.lands, status == 0, "%+v", c)
		client.close()
		server.close()
		pin.Release()

		want := make([]byte, 3*n)
		if c.lands {
			copy(want[from:], pattern(n))
		}
		assert.True(r, bytes.Equal(want, sink.Bytes()), "%+v", c)
	}
}

func TestGrantOpensJustItsBytes(t *testing.T) { eachProfile(t, grantOpensJustItsBytes) }

func TestDeviceGrantOpensJustItsBytes(t *testing.T) { eachDevice(t, grantOpensJustItsBytes) }

func TestMemoryThatCanNeverFitEvictsNothing(t *testing.T) {
	onMLX5(t, func(r *rig) {
		r.clientSim.SetLockLimit(8 * mib)
		e := r.mustLone()
		idle, err := e.Borrow(Chunk)
		require.NoError(r, err)
		idle.Release()
		pinned := r.pinned()

		huge, err := r.client.Map(16 * mib)
		require.NoError(r, err)
		defer huge.Close()
		_, err = e.Pin(huge)
		assert.ErrorIs(r, err, ErrNoLoan)
		assert.Equal(r, pinned, r.pinned())
		assert.False(r, r.client.Pressed())
	})
}
