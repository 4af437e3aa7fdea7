package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// childEnv marks a process that measureLocally started.
const childEnv = "VERBLINE_BENCH_CHILD"

// whileParentLives returns a context that, in a child process, ends with standard
// input. The kernel closes that pipe even if the parent is killed.
func whileParentLives() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	if os.Getenv(childEnv) != "" {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			cancel()
		}()
	}
	return ctx, cancel
}

// measureLocally starts a listener, and processes for any ranks beyond its own.
func measureLocally(ctx context.Context, o *options, stdout io.Writer) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	others := childProcesses{fail: fail}
	err := func() error {
		address, err := others.startListener(o)
		if err != nil {
			return err
		}
		own := min(o.perProcess, o.plan.Ranks-1)
		for left := o.plan.Ranks - 1 - own; left > 0; left -= o.perProcess {
			args := append(o.childArgs(), "--ranks-per-process", strconv.Itoa(min(left, o.perProcess)), address)
			if err := others.start(args, nil); err != nil {
				return err
			}
		}
		return measure(ctx, o, address, own, stdout)
	}()
	childErrors := others.stop()
	if err != nil {
		return withChildErrors(err, childErrors)
	}
	return nil
}

// childArgs returns the command line for another process of the same run.
func (o *options) childArgs() []string {
	args := []string{o.benchmark.Name}
	for name, value := range o.flags.given {
		if name != "svg" {
			args = append(args, "--"+name+"="+value)
		}
	}
	if !o.compare {
		args = append(args, "--mode", o.config.Mode.String()) // The default differs with an address.
	}
	return args
}

// childProcesses are the other processes of a local run.
type childProcesses struct {
	children []*child
	running  sync.WaitGroup
	fail     context.CancelCauseFunc
}

type child struct {
	cmd    *exec.Cmd
	stdin  io.Closer
	stderr bytes.Buffer
}

func (p *childProcesses) start(args []string, stdout io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	c := &child{cmd: exec.Command(self, args...)}
	c.cmd.Env, c.cmd.Stdout, c.cmd.Stderr = append(os.Environ(), childEnv+"=1"), stdout, &c.stderr
	c.stdin, err = c.cmd.StdinPipe()
	if err != nil {
		return err
	}
	if err := c.cmd.Start(); err != nil {
		return err
	}
	p.children = append(p.children, c)
	p.running.Go(func() {
		if err := c.cmd.Wait(); err != nil {
			p.fail(fmt.Errorf("another rank's process ended: %w", err))
		}
	})
	return nil
}

// startListener starts the listener as the first child, and returns its address.
func (p *childProcesses) startListener(o *options) (string, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return "", err
	}
	err = p.start(append(o.childArgs(), "--listen", "127.0.0.1:0"), w)
	_ = w.Close()
	line, _ := bufio.NewReader(r).ReadString('\n')
	p.running.Go(func() {
		defer r.Close()
		_, _ = io.Copy(io.Discard, r)
	})
	if err != nil || line != "" {
		return strings.TrimSpace(strings.TrimPrefix(line, listening)), err
	}
	p.running.Wait()
	reason := strings.TrimPrefix(strings.TrimSpace(p.children[0].stderr.String()), "verbline "+o.benchmark.Name+": ")
	return "", errors.New(cmp.Or(reason, "the listener ended with no error message"))
}

// stop ends the children, and returns the lines of their error output.
func (p *childProcesses) stop() (childErrors []string) {
	for _, c := range p.children {
		_ = c.stdin.Close()
		// A suspended process would never see its input end.
		defer time.AfterFunc(5*time.Second, func() { _ = c.cmd.Process.Kill() }).Stop()
	}
	p.running.Wait()
	for _, c := range p.children {
		childErrors = slices.AppendSeq(childErrors, strings.Lines(c.stderr.String()))
	}
	return childErrors
}

// withChildErrors adds the error output of the other processes, since the cause may lie there.
func withChildErrors(err error, childErrors []string) error {
	const maxLines = 20
	var distinct []string
	for _, line := range childErrors {
		line = strings.TrimSpace(line)
		repeatsErr := strings.HasSuffix(line, err.Error()) || strings.HasSuffix(line, context.Canceled.Error())
		if !repeatsErr && !slices.Contains(distinct, line) && len(distinct) < maxLines {
			distinct = append(distinct, line)
		}
	}
	if len(distinct) == 0 {
		return err
	}
	return fmt.Errorf("%w\nThe other processes said:\n  %s", err, strings.Join(distinct, "\n  "))
}
