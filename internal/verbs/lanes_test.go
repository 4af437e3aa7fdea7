//go:build linux && cgo

package verbs

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
)

func TestStuckDeviceFillsOnlyItsShareOfALane(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, unstuck := newLane(), make(chan struct{})
		var entered atomic.Int64
		call := func(device string) {
			defer l.enter(device).leave()
			entered.Add(1)
			<-unstuck
		}
		for range 500 {
			go call("stuck")
		}
		synctest.Wait()
		assert.EqualValues(t, callsPerDevice, entered.Load())
		l.enter("sound").leave()

		for i := range 500 {
			go call(fmt.Sprint("device", i))
		}
		synctest.Wait()
		assert.EqualValues(t, callsPerLane, entered.Load())
		close(unstuck)
		synctest.Wait()
		assert.EqualValues(t, 1000, entered.Load())
	})
}

func TestShortagesAreFoundInTheLoadersMessages(t *testing.T) {
	for message, want := range map[string]error{
		"libibverbs.so.1: cannot open shared object file: Too many open files":           syscall.EMFILE,
		"libibverbs.so.1: cannot open shared object file: Too many open files in system": syscall.ENFILE,
		"libnl-3.so.200: failed to map segment from shared object":                       syscall.ENOMEM,
		"libibverbs.so.1: cannot open shared object file: No such file or directory":     nil,
	} {
		assert.Equal(t, want, loaderShortage(message), message)
	}
}
