-- It holds an interval as well as a cron line.
ALTER TABLE schedules RENAME COLUMN cron TO repeat;
