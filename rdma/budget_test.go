package rdma

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// onQIB has rings that cost no locked memory, so that only buffers count.
func onQIB(t *testing.T, test func(*rig)) { simulate(t, simdev.QIB(), simdev.QIB(), test) }

func (r *rig) pinned() int64 {
	pinned, _ := r.client.Pinned()
	return pinned
}

func (r *rig) limit() int64 {
	_, limit := r.client.Pinned()
	return limit
}

func TestBudgetIsTheLeastOfItsBoundsAndNamesIt(t *testing.T) {
	const none = verbs.Unlimited
	for name, c := range map[string]struct {
		lock, cgroup, others, maxPinned int64
		want                            int64
		advice                          string
	}{
		"no limit":               {none, none, 0, 0, 256 * mib, "default budget"},
		"the usual lock limit":   {8 * mib, none, 0, 0, 6 * mib, "limit is 8 MiB; raise it with ulimit -l"},
		"the old lock limit":     {64 * kib, none, 0, 0, 48 * kib, "limit is 64 KiB"},
		"a cgroup":               {none, 64 * mib, 0, 0, 8 * mib, "cgroup"},
		"a cgroup under a limit": {8 * mib, 16 * mib, 0, 0, 2 * mib, "cgroup"},
		"another library's pins": {8 * mib, none, 4 * mib, 0, 3 * mib, "ulimit -l"},
		"MaxPinned":              {8 * mib, 4 * mib, 0, mib + 1, mib, "MaxPinned sets"},
		"MaxPinned over a limit": {mib, none, 0, 8 * mib, 768 * kib, "ulimit -l"},
	} {
		t.Run(name, func(t *testing.T) {
			onQIB(t, func(r *rig) {
				r.clientSim.SetLockLimit(c.lock)
				r.clientSim.SetCgroupLimit(c.cgroup)
				r.clientSim.PinElsewhere(c.others)
				r.client = r.client.WithBudget(c.maxPinned)
				assert.Equal(r, c.want, r.limit())
				assert.Zero(r, r.clientSim.Live(), "nothing is pinned before it is needed")

				n, err := r.mustLone().borrowAll(Floor)
				assert.EqualValues(r, c.want/FloorSize, n)
				assert.Equal(r, c.want, r.clientSim.Live().Pinned)
				var refusal *MemoryError
				require.ErrorAs(r, err, &refusal)
				assert.ErrorContains(r, err, c.advice)
				assert.Equal(r, [2]int64{c.want, c.want}, [2]int64{refusal.Pinned, refusal.Budget})
				assert.Equal(r, c.lock == none, refusal.LockLimit == -1)
				assert.NoError(r, refusal.Err, "the kernel was never asked")
			})
		})
	}
}

func TestLockLimitOfZeroIsNamed(t *testing.T) {
	eachProfile(t, func(r *rig) {
		r.clientSim.SetLockLimit(0)
		_, err := r.client.Resolve(r.ctx, r.serverAddr(), r.opts)
		var refusal *MemoryError
		require.ErrorAs(r, err, &refusal)
		assert.Zero(r, refusal.LockLimit)
		assert.ErrorContains(r, err, "ulimit -l")
	})
}

func TestOneConnectionFitsIn64KiB(t *testing.T) {
	eachProfile(t, func(r *rig) {
		r.clientSim.SetLockLimit(64 * kib)
		r.serverSim.SetLockLimit(64 * kib)
		if r.report().RingBytes > 36*kib { // Broadcom's rings leave no room for a proof and a floor.
			l, requests := r.listen()
			_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
			assert.ErrorContains(r, err, "limit is 64 KiB")
			assert.Equal(r, []string{"bnxt_re_0"}, r.clientSim.DeviceNames())
			return
		}
		client, server := r.connect()
		client.sendTo(server, Floor, pattern(FloorSize))
		_, err := client.Borrow(Chunk)
		assert.ErrorIs(r, err, ErrNoLoan)
	})
}

func TestRingsAreCountedAndConnectionsStopAtTheBudget(t *testing.T) {
	eachProfile(t, func(r *rig) {
		r.clientSim.SetLockLimit(8 * mib)
		var err error
		connections := -1
		for ; err == nil; connections++ {
			var e *end
			if e, err = r.lone(); err == nil {
				_, err = e.tryBorrow(Floor)
			}
			require.Equal(r, r.clientSim.Live().Pinned, r.pinned())
		}
		var refusal *MemoryError
		require.ErrorAs(r, err, &refusal)
		assert.NoError(r, refusal.Err)
		assert.LessOrEqual(r, r.pinned(), int64(6*mib))
		assert.EqualValues(r, 6*mib/r.report().IdleBytes, connections)
	})
}

func TestLoansLeaveRoomForNewConnections(t *testing.T) {
	onQIB(t, func(r *rig) {
		r.clientSim.SetLockLimit(8 * mib)
		e := r.mustLone()
		assert.False(r, r.client.Pressed())
		for _, class := range []Class{Chunk, Slot} {
			_, err := e.borrowAll(class)
			assert.ErrorIs(r, err, ErrNoLoan)
		}
		_, err := e.Expose(4*kib, mib)
		assert.ErrorIs(r, err, ErrNoLoan)
		assert.EqualValues(r, 6*mib/4, r.pinned())

		assert.True(r, r.client.Pressed())
		time.Sleep(pressedFor)
		assert.False(r, r.client.Pressed())
		r.connect()
	})
}

func TestBudgetFollowsTheLimits(t *testing.T) {
	onQIB(t, func(r *rig) {
		r.clientSim.SetLockLimit(8 * mib)
		e := r.mustLone()
		for range 16 {
			e.borrow(Chunk)
		}
		time.Sleep(limitsFreshFor)
		assert.EqualValues(r, 6*mib, r.limit(), "its own pins are not another library's")

		r.clientSim.PinElsewhere(7 * mib)
		time.Sleep(limitsFreshFor)
		assert.EqualValues(r, 768*kib, r.limit())
		_, err := e.Borrow(Floor)
		assert.ErrorAs(r, err, new(*MemoryError))

		r.clientSim.PinElsewhere(0)
		time.Sleep(limitsFreshFor)
		e.borrow(Floor)
	})
}

func TestKernelsRefusalShrinksTheBudgetForAWhile(t *testing.T) {
	for _, errno := range []error{syscall.ENOMEM, syscall.EPERM} {
		onQIB(t, func(r *rig) {
			e := r.mustLone()
			e.borrow(Floor)
			r.clientSim.Fail("Register", errno, 1)
			_, err := e.Borrow(Slot)
			assert.ErrorIs(r, err, ErrNoLoan)
			assert.ErrorIs(r, err, errno)
			assert.ErrorContains(r, err, "kernel's log")

			time.Sleep(shrunkFor - limitsFreshFor)
			assert.Equal(r, r.pinned(), r.limit())
			asked := r.clientSim.Count("Register")
			_, err = e.borrowAll(Floor)
			assert.ErrorAs(r, err, new(*MemoryError))
			assert.Equal(r, asked, r.clientSim.Count("Register"))

			time.Sleep(limitsFreshFor)
			e.borrow(Slot)
			assert.EqualValues(r, defaultBudget, r.limit())
		})
	}
}

func TestOtherRefusalsDoNotShrinkTheBudget(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		r.clientSim.Fail("Register", syscall.ENOMEM, 1)
		_, err := e.Borrow(Floor)
		require.ErrorIs(r, err, syscall.ENOMEM)
		e.borrow(Floor) // With nothing pinned, there was nothing to shrink to.

		r.clientSim.Fail("Register", syscall.EFAULT, 1)
		_, err = e.Borrow(Slot)
		assert.ErrorIs(r, err, syscall.EFAULT)
		assert.False(r, errors.As(err, new(*MemoryError)))
		e.borrow(Slot)
	})
}

func TestRefusedSlabIsAskedForByHalves(t *testing.T) {
	onQIB(t, func(r *rig) {
		r.clientSim.SetLockLimit(64 * mib)
		e := r.mustLone()
		require.EqualValues(r, 48*mib, r.limit())
		r.clientSim.PinElsewhere(63*mib + 4*kib) // too lately for the budget to know
		n, err := e.borrowAll(Floor)
		assert.Equal(r, mib/FloorSize-1, n)
		assert.ErrorIs(r, err, syscall.ENOMEM)
		assert.ErrorContains(r, err, "limit is 64 MiB")
	})
}

func TestTwoDevicesShareOneBudget(t *testing.T) {
	simulateHosts(t, []simdev.Profile{simdev.QIB(), simdev.QIB()}, nil, func(r *rig) {
		r.client = r.client.WithBudget(mib)
		first := r.mustLone()
		second, err := r.own(r.client.newQueuePair("qib_1", 1))
		require.NoError(r, err)
		_, _ = first.borrowAll(Floor)
		_, err = second.Borrow(Floor)
		require.ErrorAs(r, err, new(*MemoryError))

		first.releaseAll()
		n, _ := second.borrowAll(Floor)
		assert.Equal(r, mib/FloorSize, n, "idle slabs make way at once")
	})
}
