// Command kadm times franz-go's kadm.Lag over every group, for `cargo xtask bench scan`.
// It prints the lag of each group, and the wall and CPU seconds of each call after the first.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

const callCount = 16

// getCPUSeconds returns the user and system CPU time of this process.
func getCPUSeconds() float64 {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

func main() {
	client, err := kgo.NewClient(kgo.SeedBrokers(os.Args[1]))
	if err != nil {
		log.Fatal(err)
	}
	admin := kadm.NewClient(client)
	lagByGroup := map[string]int64{}
	var wallSeconds []float64
	var startCPUSeconds float64
	for callIndex := range callCount {
		startTime := time.Now()
		groups, err := admin.Lag(context.Background())
		if err != nil {
			log.Fatal(err)
		}
		if callIndex > 0 {
			wallSeconds = append(wallSeconds, time.Since(startTime).Seconds())
			continue
		}
		for name, group := range groups {
			lagByGroup[name] = group.Lag.Total()
		}
		startCPUSeconds = getCPUSeconds()
	}
	result := map[string]any{"lags": lagByGroup, "walls": wallSeconds, "cpu": (getCPUSeconds() - startCPUSeconds) / (callCount - 1)}
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
