//go:build linux

package setup

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// leaveDescriptors takes all the process's descriptors but some, until release is called.
func leaveDescriptors(free int) (release func(), err error) {
	time.Sleep(time.Millisecond) // Go's poller opens its own descriptors on first use.
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}); err != nil {
		return nil, err
	}
	var held []int
	for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
		held = append(held, fd)
	}
	closeAll := func(fds []int) {
		for _, fd := range fds {
			_ = syscall.Close(fd)
		}
	}
	closeAll(held[:free])
	return func() { closeAll(held[free:]) }, nil
}

// firstUseWhileShort meets RDMA for the first time with few descriptors free, and
// prints how that went. Then it frees them, and must get RDMA.
var firstUseWhileShort = testbed.NewRole("first use while short", func(args []string) error {
	free, _ := strconv.Atoi(args[0])
	device, address := args[1], args[2]
	transport, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: device})
	if err != nil {
		return err
	}
	dial := func() error {
		ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
		defer cancel()
		c, err := transport.DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return c.Close()
	}
	release, err := leaveDescriptors(free)
	if err != nil {
		return err
	}
	err = rdma.System().Usable(rdma.Selector{Device: device})
	if err == nil {
		err = dial()
	}
	if err != nil && (!errors.Is(err, syscall.EMFILE) || errors.Is(err, rdma.ErrNoDevice) || errors.Is(err, rdma.ErrNoLibrary)) {
		return fmt.Errorf("with %d free: %w", free, err)
	}
	fmt.Println(err)

	release()
	if err := errors.Join(dial(), transport.Close()); err != nil {
		return fmt.Errorf("after %d free: %w", free, err)
	}
	fmt.Println("closed")
	_, _ = bufio.NewReader(os.Stdin).ReadString('\n')
	return nil
})

func TestGuestFirstUseWithAnyNumberOfDescriptorsFree(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.OnDevice(t, device, rig.Strict)
		address := r.Address()
		go func() {
			for c, err := r.Listener.Accept(); err == nil; c, err = r.Listener.Accept() {
				go c.Close()
			}
		}()
		run := func(free int) (outcome string, files int) {
			child := firstUseWhileShort.Start(t, strconv.Itoa(free), device, address)
			outcome = child.Line()
			require.Equal(t, "closed", child.Line())
			files = testbed.UsageOf(t, child.Pid).Descriptors
			require.NoError(t, child.Wait())
			return outcome, files
		}

		outcome, usual := run(40)
		require.Equal(t, "<nil>", outcome)
		for free, outcome := 0, ""; outcome != "<nil>"; free++ {
			require.Less(t, free, 20)
			var files int
			outcome, files = run(free)
			t.Logf("%d free: %s", free, outcome)
			assert.LessOrEqual(t, files, usual, "descriptors left after %d free", free)
			if strings.Contains(outcome, "rdma: ") {
				assert.Contains(t, outcome, "ulimit -n")
			}
		}
	})
}

// dialWhileShort must get a working connection with few descriptors free, and RDMA on
// that same connection once it has freed them.
var dialWhileShort = testbed.NewRole("dial while short", func(args []string) error {
	free, _ := strconv.Atoi(args[0])
	transport, err := conn.NewTransport(conn.Config{Device: args[1]})
	if err != nil {
		return err
	}
	release, err := leaveDescriptors(free)
	if err != nil {
		return err
	}
	c, err := transport.DialContext(context.Background(), "tcp", args[2])
	if err != nil {
		return err
	}
	if err := ask(c, "short", "short"); err != nil {
		return err
	}
	info, _ := conn.InfoOf(c)
	fmt.Println(errors.Is(info.Fallback, syscall.EMFILE), info.Fallback)

	release()
	for began := time.Now(); !info.RDMA; info, _ = conn.InfoOf(c) {
		if time.Since(began) > testbed.Patience {
			return info.Fallback
		}
		time.Sleep(50 * time.Millisecond)
	}
	return errors.Join(ask(c, "moved", "moved"), c.Close())
})

func TestGuestDialWithFewDescriptorsFreeMovesToRDMALater(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.OnDevice(t, device, conn.Config{})
		serveEach(t, r.ListenAfresh(), echoBack)
		var children []*testbed.Child
		for _, free := range []string{"1", "2", "3", "6"} {
			child := dialWhileShort.Start(t, free, device, r.Address())
			assert.Regexp(t, "^true ", child.Line(), "with %s free", free)
			children = append(children, child)
		}
		for _, child := range children {
			assert.NoError(t, child.Wait())
		}
	})
}

var askWithNoDescriptor = testbed.NewRole("ask with no descriptor", func([]string) error {
	release, err := leaveDescriptors(0)
	if err != nil {
		return err
	}
	err = rdma.System().Usable(rdma.Selector{})
	release()
	fmt.Println(err)
	return nil
})

func TestHostWithNoDeviceSaysSoWithNoDescriptorFree(t *testing.T) {
	if _, err := os.Stat("/dev/infiniband"); err == nil || !rig.BuiltWithCgo() {
		t.Skip("this needs cgo, and a host with no RDMA device")
	}
	child := askWithNoDescriptor.Start(t)
	assert.Contains(t, child.Line(), rdma.ErrNoDevice.Error())
	assert.NoError(t, child.Wait())
}
