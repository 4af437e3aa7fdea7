//go:build unix

package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/testbed"
)

// neighbourEnv makes the process a neighbour: the child that serves conversations over shared
// memory. Its value has the flags that bound a conversation.
const neighbourEnv = "VERBLINE_SOAK_NEIGHBOUR"

// lastWordsSeed is no conversation's. The neighbour answers it with some bytes, and kills itself.
const lastWordsSeed = 4

// A sharingSoak talks to one neighbour after another, freezes each now and then, and has it killed.
type sharingSoak struct {
	deviceSoak
	freezes, kills int
}

func soakSharing(ctx context.Context, o options, logger *log.Logger, fail func(error)) {
	s := &sharingSoak{deviceSoak: deviceSoak{options: o, index: 255, log: logger, fail: fail}}
	running, stop := context.WithTimeout(ctx, s.duration)
	defer stop()
	for r := s.rand(0); running.Err() == nil; {
		s.check(s.outlive(running, r))
	}
	s.log.Printf("shared memory: %d conversations; %d MiB checked; %d freezes; %d neighbours killed",
		s.conversations.Load(), s.bytes.Load()>>20, s.freezes, s.kills)
}

// outlive soaks one neighbour, from its start to its death.
func (s *sharingSoak) outlive(ctx context.Context, r *rand.Rand) error {
	t, err := conn.NewTransport(conn.Config{SharedMemory: true, Spin: []time.Duration{0, -1}[r.IntN(2)]})
	if err != nil {
		return err
	}
	defer t.Close()
	neighbour, address, err := s.startNeighbour()
	if err != nil {
		return err
	}
	var doomed atomic.Bool
	var talkers sync.WaitGroup
	defer func() {
		doomed.Store(true)
		_, _ = neighbour.Process.Kill(), neighbour.Wait() // It should have died already.
		talkers.Wait()
	}()
	for range s.conns {
		seeds := rand.New(rand.NewPCG(r.Uint64(), 0))
		talkers.Go(func() {
			for !doomed.Load() {
				// Once the neighbour may be dead, only a hang or wrong bytes are failures.
				err := s.converseWith(t, address, seeds.Uint64()|1)
				if err != nil && (!doomed.Load() || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, testbed.ErrDamaged)) {
					s.fail(err)
					return
				}
			}
		})
	}

	last, err := s.meet(t, address, lastWordsSeed)
	if err != nil {
		return err
	}
	period := min(s.calm, 2*time.Second)
	if period == 0 {
		<-ctx.Done()
	}
	for i := 0; i < 4 && sleep(ctx, time.Duration(r.Int64N(int64(period)+1))); i++ {
		err := neighbour.Process.Signal(syscall.SIGSTOP)
		sleep(ctx, soak.Size(r, period))
		if err := errors.Join(err, neighbour.Process.Signal(syscall.SIGCONT)); err != nil {
			return err
		}
		s.freezes++
	}
	doomed.Store(true)
	s.kills++
	return s.hearLastWords(last, soak.Size(r, 4<<20))
}

func (s *sharingSoak) startNeighbour() (child *exec.Cmd, address string, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, "", err
	}
	child = exec.Command(self)
	child.Env, child.Stderr = append(os.Environ(), fmt.Sprintf("%s=-shared-memory -for %v -stall %v", neighbourEnv, s.duration, s.stall)), os.Stderr
	_, inErr := child.StdinPipe() // It ends with this process.
	out, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		return nil, "", err
	}
	address, err = bufio.NewReader(out).ReadString('\n')
	return child, strings.TrimSpace(address), err
}

func (s *sharingSoak) meet(t *conn.Transport, address string, seed uint64) (net.Conn, error) {
	c, err := t.DialContext(context.Background(), "tcp", address)
	if err == nil {
		err = s.introduce(c, seed)
	}
	if info, _ := conn.InfoOf(c); err == nil && !info.SharedMemory {
		err = fmt.Errorf("a connection is not on shared memory: %w", info.SharedMemoryFallback)
	}
	return c, err
}

func (s *sharingSoak) converseWith(t *conn.Transport, address string, seed uint64) error {
	c, err := s.meet(t, address, seed)
	if err != nil {
		return err
	}
	s.conversations.Add(1)
	return s.talk(c, seed, true)
}

// hearLastWords must get all that the neighbour wrote before it died, and then a reset.
func (s *sharingSoak) hearLastWords(c net.Conn, size int) error {
	err := errors.Join(c.SetDeadline(time.Now().Add(s.stall)), binary.Write(c, binary.BigEndian, uint32(size)))
	if err == nil {
		err = testbed.Expect(c, size, size)
	}
	if err != nil {
		return fmt.Errorf("last words of %d bytes: %w", size, err)
	}
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		return fmt.Errorf("a neighbour that was killed gave no reset: %w", err)
	}
	return nil
}

// actAsNeighbour returns only if the process is not one.
func actAsNeighbour() {
	args, is := os.LookupEnv(neighbourEnv)
	if !is {
		return
	}
	s := &deviceSoak{fail: func(err error) { log.Fatalf("the neighbour: %v", err) }}
	var err error
	s.options, err = parse(strings.Fields(args), os.Stderr)
	s.check(err)
	// A dialler that is frozen or starved before its hello would otherwise pass for a plain client.
	t, err := conn.NewTransport(conn.Config{SharedMemory: true, HelloWait: s.stall})
	s.check(err)
	l, err := t.Listen("tcp", "127.0.0.1:0")
	s.check(err)
	fmt.Println(l.Addr())
	go func() {
		for {
			c, err := l.Accept()
			s.check(err)
			go s.answerAsNeighbour(c)
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func (s *deviceSoak) answerAsNeighbour(c net.Conn) {
	var seed uint64
	if binary.Read(c, binary.BigEndian, &seed) != nil {
		return // The dialler either tries again or reports the failure itself.
	}
	_, err := c.Write([]byte{1})
	s.check(err)
	if seed != lastWordsSeed {
		s.check(s.talk(c, seed, false))
		return
	}
	var size uint32
	s.check(binary.Read(c, binary.BigEndian, &size))
	s.check(testbed.Send(c, int(size), int(size), 100<<10))
	s.check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	runtime.KeepAlive(c) // The collector would close it cleanly, and the dialler expects a reset.
}
